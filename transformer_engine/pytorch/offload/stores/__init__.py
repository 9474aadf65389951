"""Holds the bytes that leave the device, in pinned memory or in a file, and does the copies.

``tiers`` gathers a device's stores: the ``pinned_pool`` for saved tensors, ``host_buffers`` for
persistent ones, and the ``disk`` for whatever passes the host budget, which ``pinned`` counts.
They see only vectors of bytes. ``disk_speed`` tells the planner what the file would cost.
"""
