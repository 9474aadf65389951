"""Packs and unpacks saved tensors, and carries out the policy's orders.

Only this folder writes a pass. The frontend installs the ``hooks`` and tells the ``engine`` where
layers begin and end. In forward, the engine hands each tensor to the open layer's ``recorder``,
which uses ``sorting`` and ``names``. In backward it hands each to the pass's ``backward``. Both ask
the policy what to do, and give its orders to ``moves``. ``other_holders`` looks for what we miss,
and ``failures`` hears of running out of memory.
"""
