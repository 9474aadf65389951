"""Compiles the stand-ins for NVIDIA's libraries.

All the code is in libnullcuda.so: the functions in ``csrc/``, and a weak default for every other
one that is imported. Each library that torch names is an empty shell that depends on it.
"""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

from . import imports, wheels
from .cache import made_once

BUILDER = Path(__file__).parent
SOURCES = BUILDER.parent / "csrc"

_MAKES_A_HANDLE = re.compile(r"(cublas|cudnn).*Create(_v2)?$")
_LAUNCHES = re.compile(r"[gG]emm|gemv|LtMatmul$|BackendExecute$|^nccl(All|Reduce|Broad|Send|Recv)")


def built(site: Path) -> Path:
    """The folder that holds the libraries."""
    files = sorted([*SOURCES.iterdir(), *BUILDER.glob("*.py")])
    inputs = [bytes(site), *(file.read_bytes() for file in files)]
    return made_once("libraries", inputs, functools.partial(_build, site))


def _build(site: Path, folder: Path) -> None:
    print("nullcuda: building the stand-in libraries", file=sys.stderr)
    defaults = folder / "defaults.cpp"
    lines = ['extern "C" {', "void nullcuda_note_kernel(const char*);", "static long handle;"]
    defaults.write_text("\n".join([*lines, *map(_default, sorted(imports.functions(site))), "}"]))
    includes = [f"-isystem{path}" for path in wheels.include_folders(site)]
    sources = [*sorted(SOURCES.glob("*.cpp")), defaults]
    _link(folder / "libnullcuda.so", "-std=c++17", "-O1", "-pthread", *includes, *sources)

    for name, versions in imports.libraries(site).items():
        options = ["-Wl,--no-as-needed", folder / "libnullcuda.so"]
        if versions:
            script = folder / f"{name}.versions"
            script.write_text("".join(f"{version} {{}};\n" for version in sorted(versions)))
            options.append(f"-Wl,--version-script={script}")
        _link(folder / name, *options)


def _default(function: str) -> str:
    """A definition that succeeds, which in all these libraries is to return 0."""
    parameters, body = "", ""
    if _MAKES_A_HANDLE.match(function):
        parameters, body = "void** made", "*made = &handle;"
    elif _LAUNCHES.search(function):
        body = f'nullcuda_note_kernel("{function}");'
    return f"__attribute__((weak)) int {function}({parameters}) {{ {body} return 0; }}"


def _link(library: Path, *arguments: str | Path) -> None:
    command = [os.environ.get("CXX", "c++"), "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
    subprocess.run([*command, *arguments, "-o", library], check=True)
