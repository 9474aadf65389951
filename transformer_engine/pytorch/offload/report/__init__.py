"""Describes a pass to the user. It only reads the log, the trace and the ledger.

The engine calls ``report`` for the figures, which ``table`` prints and ``timeline`` draws, and
calls ``diagnosis`` to say why nothing was freed. ``out_of_memory`` words the note on that error.
"""
