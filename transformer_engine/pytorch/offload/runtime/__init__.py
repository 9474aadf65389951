"""Packs and unpacks saved tensors, and carries out the policy's orders.

Only this folder writes a pass. The frontend installs the ``hooks`` and tells the ``engine`` where
layers begin and end. In forward, the engine hands each tensor to the open layer's ``recorder``,
which packs it with ``capture`` and ``names``. In backward it hands each to the pass's ``backward``.
Both give the policy's orders to ``moves``. The ``observer`` records operators for ``replays``,
``other_holders`` looks for what we miss, and ``failures`` notes running out of memory.
"""
