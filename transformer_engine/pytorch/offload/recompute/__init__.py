"""Recomputes dropped tensors: what could be replayed, its verification, and the replay itself.

A layer's ``tape`` lists its steps: the ``operators`` that it ran, and our modules' recompute
candidates. ``verification`` tries them in the first pass. ``candidates`` describes them for the
planner. Each one that it picks becomes a ``replay``, which ``checksums`` compares with forward.
"""
