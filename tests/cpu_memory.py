"""Two measures of this process's memory: its CPU tensors alone, and its whole heap.

Torch keeps no statistics for the CPU, so cpu_memory.cpp gives it an allocator that counts.
"""

import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path

import torch

_SOURCE = Path(__file__).with_suffix(".cpp")


def _built_library():
    digest = hashlib.sha256(torch.__version__.encode() + _SOURCE.read_bytes()).hexdigest()
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    library = cache / "transformer_engine_tests" / f"cpu_memory-{digest[:16]}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        own = library.with_suffix(f".{os.getpid()}")  # other workers may be building it too
        root = Path(torch.__file__).parent
        compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-O1", "-fPIC", "-shared"]
        against_torch = ["-isystem", root / "include", "-L", root / "lib", "-lc10"]
        subprocess.run([*compiler, _SOURCE, *against_torch, "-o", own], check=True)
        own.replace(library)
    return library


@functools.cache
def start_counting():
    """Installs the allocator, and returns its library. Older tensors are never counted."""
    library = ctypes.CDLL(_built_library())
    library.tensor_bytes.restype = ctypes.c_size_t
    library.install()
    return library


def tensor_bytes():
    """Exact, whatever else the process has run."""
    return start_counting().tensor_bytes()


class _MallocInfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in ["a", "b", "c", "d", "mapped", "f", "g", "in_use", "i", "j"]
    ]


def heap_bytes():
    """Tensors, graphs and records. Python and coverage add to it whenever code first runs."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _MallocInfo
    info = mallinfo()
    return info.mapped + info.in_use
