"""Runs ``te-offload`` as ``python -m transformer_engine.cli``."""

import sys

from .main import main

if __name__ == "__main__":
    sys.exit(main())
