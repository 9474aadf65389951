"""The device and a few small tools. Every other folder may use them.

This folder knows nothing of passes or plans. ``device`` is the engine's only door to CUDA.
"""
