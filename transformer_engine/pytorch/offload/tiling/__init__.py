"""Computes what acts on each token alone in tiles, so that its intermediates never exist whole.

Note [Lazy tensors]
A *row* is one token's vector: a tensor's last dimension. While a ``Scope`` is open, it *marks* the
tensors that enter modules. A function of a marked tensor that treats each row alone is not run. It
is recorded, and returns a *lazy* tensor, on which further such functions are recorded too. The
model's own code runs once, as ever, and sees tensors of the usual shapes.

Any other use *materializes* the lazy tensor: what was recorded runs on one *tile* of rows at a
time, and fills the whole result. Only its *sources*, the real tensors that it came from, are saved.
Backward runs each tile again, this time under autograd. Start reading at ``lazy.py``.
"""
