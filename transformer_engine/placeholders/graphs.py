"""Defines the placeholder for CUDA graphs.

The function stays out of a module named ``graph``, where clients would find it.
"""

from .base import refusing_function

make_graphed_callables = refusing_function(
    "make_graphed_callables", "Call the modules as they are, without CUDA graphs."
)
