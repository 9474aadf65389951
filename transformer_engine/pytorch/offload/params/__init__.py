"""What outlives a pass, and is not always on the device: weights, gradients and optimizer state.

One mechanism keeps all three in homes off the device. A ``lasting`` handle owns each storage, and
``queue`` moves them. The user sees a ``offloaded_tensor`` for a gradient or for state, and a Parameter
keeps its identity as a ``streamed`` one, under a ``guard``.

The ``offloader`` carries out the policy's placement with ``weights``, ``gradients`` and
``optimizers``, and ``prefetcher`` brings each layer what it needs. ``offloadable`` says what may go.

``movable`` lets the plan for saved tensors take a weight away between its forward and its backward.
``known`` remembers which storages are weights.
"""
