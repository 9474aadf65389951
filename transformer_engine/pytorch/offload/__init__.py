"""Implements the offload engine, whose API is ``cpu_offload``. See docs/architecture.md."""
