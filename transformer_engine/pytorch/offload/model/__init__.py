"""Offloading for a whole model, through hooks on its modules."""
