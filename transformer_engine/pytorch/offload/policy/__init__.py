"""Decides what leaves the device and what comes back, and when.

A policy only answers. The runtime tells it of each event, gets back a list of orders, and carries
them out. ``base`` defines the questions; ``layer_count``, ``manual`` and ``budget`` answer them.

The other files serve the budget. ``calibration`` keeps what the first steps measured (a ``profile``
of the layers, and the ``headroom`` on the device), ``prediction`` scales that to another batch,
``planning`` looks up the plan, and ``residency`` holds the cap whether or not the plan fits.
"""
