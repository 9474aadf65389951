"""Where bytes go when they leave the device: a pool of pinned memory, and a file.

The stores own that space and the streams and threads that copy to it. They see only vectors of
bytes. ``tensors.resources`` calls ``Stores``, which offers the bytes to each ``Store`` in turn.
``disk_speed`` tells the planner what the file would cost. ``pinned`` and ``disk_space`` keep
the stores from taking more than the machine can spare.
"""
