"""Implements context parallelism: attention on sequences that are shared out over ranks.

``chunks.py`` says which tokens a rank holds, and ``spread.py`` picks one of two methods for a call:
ring attention (``ring.py``), which passes keys, or Ulysses (``ulysses.py``), which trades heads.
"""
