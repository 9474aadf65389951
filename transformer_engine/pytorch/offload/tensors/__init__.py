"""Tracks where each saved storage is, and counts the bytes.

A ``Handle`` owns a storage and moves it, and the objects in ``packed`` are autograd's references to
one. The ``Ledger`` counts bytes, the ``Trace`` times work and copies, and a ``PassLog`` lists what
a pass saved. ``runtime`` makes and drives all of them; ``policy`` and ``report`` only read them.
"""
