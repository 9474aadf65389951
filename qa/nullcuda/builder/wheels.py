"""Installs torch's CUDA build and its Triton, without the NVIDIA libraries that they ask for."""

import functools
import importlib.metadata
import platform
import subprocess
import sys
from pathlib import Path

from .cache import made_once

HEADERS = "nvidia-cuda-runtime==13.0.96"


def installed(release: str) -> Path:
    """The folder that holds this release of torch, and the Triton that it asks for."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        sys.exit("nullcuda needs Linux on x86-64.")
    inputs = [release, HEADERS, sys.implementation.cache_tag]
    return (
        made_once("wheels", map(str.encode, inputs), functools.partial(_install, release)) / "site"
    )


def include_folders(site: Path) -> list[Path]:
    """The runtime's headers, and Triton's copy of the compiler's, which those include."""
    return [site.parent / "headers/nvidia/cu13/include", site / "triton/backends/nvidia/include"]


def _install(release: str, folder: Path) -> None:
    print(f"nullcuda: installing the CUDA build of torch {release}, once (2 GB)", file=sys.stderr)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    pip += ["--no-deps", "--no-compile", "--target"]
    site = folder / "site"
    # Three equals signs, because two would also accept a build for the CPU.
    subprocess.run([*pip, site, f"torch==={release}"], check=True, stdout=sys.stderr)
    (torch,) = importlib.metadata.distributions(name="torch", path=[str(site)])
    triton = next(each for each in torch.requires or () if each.startswith("triton"))
    subprocess.run([*pip, site, triton], check=True, stdout=sys.stderr)
    # Apart from the packages, or torch would find this wheel's real runtime and load it.
    subprocess.run([*pip, folder / "headers", HEADERS], check=True, stdout=sys.stderr)
