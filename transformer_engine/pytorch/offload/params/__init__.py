"""Offloads what outlives a pass: weights, gradients and optimizer state.

Note [One rule]
An offloaded tensor behaves as the device tensor that it stands for. It says that it is on the
device, any thread may use it, and what is made from it and is as large is offloaded too.

A ``persistent`` handle owns each storage, and the device's ``transfer_queue`` moves them. The user
holds an ``offloaded_tensor``, or a Parameter that an ``offloaded_param`` guards. The ``offloader``
carries out a plan with ``weights`` and ``gradients``, as ``optimizers`` does for their state, and
the ``prefetcher`` brings each layer what it needs. Under ``offload_weights``, ``saved_weights``
lets the plan for saved tensors move such handles too.
"""
