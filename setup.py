"""Pure Python: there is no extension to compile."""

import sys
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
sys.path.insert(0, str(ROOT))  # isolated builds leave the project off the path

from build_tools.version import distribution_version  # noqa: E402

setup(
    # accelerate and Lightning look for a distribution of exactly this name.
    name="transformer_engine",
    version=distribution_version(),
    description="Transformer Engine's PyTorch interface, with offloading planned to a budget",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=find_packages(include=["transformer_engine*"]),
    package_data={"": ["py.typed"]},
    install_requires=["torch>=2.11", "tqdm"],
    extras_require={"plot": ["matplotlib"], "demo": ["chardet>=7.7", "matplotlib"]},
    entry_points={"console_scripts": ["te-offload=transformer_engine.cli.main:main"]},
)
