"""Packs and unpacks saved tensors, and carries out plans and orders. Only it writes a pass."""
