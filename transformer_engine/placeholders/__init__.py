"""Holds upstream's names that are not implemented, but that clients reach for without a guard.

Clients import, subclass, patch and construct these on behalf of users who never asked for the
feature, so all of that succeeds. Using one raises ``NotImplementedError``, except for those in
``ignored.py``, which cannot change a result and so do nothing.

Add a name only if a client fails without it. Where a client guards an import, the name's absence
is what makes it fall back to something that works. docs/compatibility.md lists them all.
"""
