"""Parameters that are not always on the device.

``movable`` lets a weight leave between its forward and its backward, under a ``guard``.
``streaming`` keeps frozen weights on the host, and has them visit the device layer by layer.
``known`` remembers which storages are weights. The runtime calls all three.
"""
