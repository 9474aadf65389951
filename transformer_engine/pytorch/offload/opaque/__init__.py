"""Runs calls that the engine cannot see into again, on other tensors, once a trial allows it.

Note [Opaque calls]
An *opaque* call is a custom operator, an autograd Function, or one of torch's functions on a tensor
subclass. Quantised layers and fused kernels are made of those. No table says what one does, so
``call.py`` takes its tensors out, and ``trial.py`` runs it on a few random tokens. It may then be
recomputed if it repeats itself and changes nothing, and tiled if it also treats each token alone.
"""
