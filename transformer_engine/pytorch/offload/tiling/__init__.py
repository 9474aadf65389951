"""Computes what acts on each token alone in tiles, so that its intermediates never exist whole.

Note [Deferring]
A *row* is one token's vector: a tensor's last dimension. While a ``Scope`` is open, it *marks* the
tensors that enter modules. A function of a marked tensor that treats each row alone is not run. It
is recorded, and returns a *deferred* tensor, on which further such functions are recorded too. The
model's own code runs once, as ever, and sees tensors of the usual shapes.

Any other use *builds* the deferred tensor: what was recorded runs on one *tile* of rows at a time,
and fills the whole result. Only its *sources*, the real tensors that it came from, are saved.
Backward runs each tile again, this time under autograd.

scope       marks tensors, and answers for what is deferred from them
deferred    the marked and the deferred tensor, and what each function does with them
composites  the cross entropy and dropout, in terms that can be recorded
nodes       the deferred tensors' place in autograd's graph
tracing     finds the operators that one function comes to
rules       which operators treat each row alone
backward    gradients, tile by tile
sums        the weights' gradients, which are sums over all the rows
program     runs what was recorded on one tile
sources     the real tensors that a deferred one needs
graph       what was recorded, as plain records
"""
