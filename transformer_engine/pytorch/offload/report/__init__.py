"""Describes a pass to the user. It only reads the log, the trace and the ledger.

``report`` gathers the ``figures``, which ``table`` prints and ``timeline`` draws. ``diagnosis``
says why nothing was freed, and ``out_of_memory`` words a note on that error.
"""
