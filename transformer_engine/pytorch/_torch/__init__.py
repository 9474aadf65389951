"""Every private or undocumented interface of torch that the package uses.

A release of torch may drop such a name, or keep it and change what it does. So ``private`` binds
each name at its first use, which lets the package import on any release. And each file here ends
with checks of the behaviours that it relies on, which ``checks`` runs when a feature is first used.
"""

# Importing a file registers its checks.
from . import (  # noqa: F401
    attention_calls,
    autograd_state,
    backward_calls,
    callers,
    checkpoint_calls,
    dispatch,
    kernel_settings,
    module_calls,
    optimizer_calls,
    resizing,
    saved_hooks,
    subclasses,
    tensor_state,
    transforms,
)
