"""The two ways in. Both check their ``arguments``, and tell an engine where layers begin and end.

``context`` is the context manager that users wrap around each layer. ``attachment`` puts the
``driver``'s hooks on the layers that ``discovery`` finds in a model. ``cpu_offload`` calls them.
"""
