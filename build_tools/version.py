"""Reads the version without importing the package, which would need torch."""

import runpy
from pathlib import Path

_VERSION_FILE = Path(__file__).parent.parent / "transformer_engine" / "_version.py"


def distribution_version() -> str:
    """The interface version, with our own release as its local suffix."""
    return str(runpy.run_path(str(_VERSION_FILE))["__version__"])
