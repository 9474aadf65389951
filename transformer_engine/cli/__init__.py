"""The ``te-offload`` command."""
