"""Implements context parallelism: attention on sequences that are shared out over ranks.

``chunks.py`` says which tokens a rank holds, and ``spread.py`` picks one of two methods for a call:
passing keys (``by_keys.py``) or trading heads (``by_heads.py``).
"""
