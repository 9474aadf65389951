#!/usr/bin/env bash
# Builds the sdist, and the wheel from it, into the given directory (default: dist/).
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
python -m build --outdir "${1:-$root/dist}" "$root"
