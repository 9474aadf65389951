"""Tiles are exact where the GEMM library gives a few rows the same bits as many.

On Intel's CPUs, MKL does so only in its strict mode, which must be chosen before its first call.
"""

import os
from pathlib import Path

_CPU = Path("/proc/cpuinfo")
if _CPU.exists() and "GenuineIntel" in _CPU.read_text():
    os.environ.setdefault("MKL_CBWR", "AUTO,STRICT")
