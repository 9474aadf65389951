"""Implements the ``te-offload`` command."""
