"""Checks the user's ``arguments``, and tells an engine where layers begin and end.

``cpu_offload`` has two ways in. Users wrap the ``context`` around each layer, or ``attachment``
hooks the ``driver``, ``placer`` and ``tile_hooks`` to the layers that ``discovery`` finds.
"""
