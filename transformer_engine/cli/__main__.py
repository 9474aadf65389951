"""``python -m transformer_engine.cli`` is ``te-offload``."""

import sys

from .main import main

if __name__ == "__main__":
    sys.exit(main())
