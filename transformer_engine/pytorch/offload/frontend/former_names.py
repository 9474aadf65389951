"""Keeps the names under which releases pickled the engine's classes, so that their files load.

A pickled model holds its hooks, and a Megatron checkpoint may hold the context in its config. When
such a class moves, add a line here. Never take one away.
"""

import sys
from types import ModuleType

import torch

from ..._torch import module_calls
from ..report import figures, report
from ..tensors import trace
from .context import OffloadContext
from .module_hooks import Hook

_PACKAGE = __name__.rsplit(".", 3)[0]
_MOVED: dict[str, dict[str, type]] = {
    "module_calls": {
        "_ConversionWatch": module_calls.ConversionWatch,
        "_FailureWatch": module_calls.FailureWatch,
    },
    "offload.context": {"OffloadContext": OffloadContext},
    "offload.model": {},
    "offload.model.driver": {"Hook": Hook},
    "offload.report": {
        "OffloadReport": report.OffloadReport,
        "_Row": figures.Row,
        "_Totals": figures.Totals,
    },
    "offload.trace": {
        "Activity": trace.Activity,
        "Shipment": trace.TransferSpan,
        "Span": trace.Span,
    },
}


def register() -> None:
    for path, classes in _MOVED.items():
        name = f"{_PACKAGE}.{path}"
        vars(sys.modules.setdefault(name, ModuleType(name))).update(classes)
    # Whoever allows the class for weights_only=True now allows only its new name.
    former = f"{_PACKAGE}.offload.context.OffloadContext"
    torch.serialization.add_safe_globals([(OffloadContext, former)])
