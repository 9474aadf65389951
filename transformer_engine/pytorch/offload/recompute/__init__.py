"""Recomputes dropped tensors: what could be replayed, its verification, and the replay."""
