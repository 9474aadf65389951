"""The releases of torch that the package supports, and the error for one that it cannot use."""

import torch

OLDEST_TESTED = "2.11.0"
NEWEST_TESTED = "2.16.0"


class UnsupportedTorchError(RuntimeError):
    """A feature relies on something private that the installed torch lacks or has changed."""


def unsupported(feature: str, reason: str) -> UnsupportedTorchError:
    """Returns the error that names the feature, both versions and the fix."""
    return UnsupportedTorchError(
        f"transformer_engine cannot do {feature} on torch {torch.__version__}: {reason}. It is "
        f"tested on torch {OLDEST_TESTED} to {NEWEST_TESTED}. Upgrade this package, or run: pip "
        f"install torch=={NEWEST_TESTED}"
    )
