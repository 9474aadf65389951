"""Wraps the device, and holds a few small tools that every other folder may use.

This folder knows nothing of passes or plans. ``device`` is the engine's only door to CUDA.
"""
