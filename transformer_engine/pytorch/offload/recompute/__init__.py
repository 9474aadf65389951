"""Making a dropped tensor again: what could be replayed, the proof, and the replay itself.

A module's ``Offer`` becomes one of the layer's ``candidates``. Those that the policy picks become a
``Replay``, which their handles run in backward. ``module_call`` makes offers for plain modules,
with the help of ``snapshot`` and ``purity``. The recorder and the driver call this folder.
"""
