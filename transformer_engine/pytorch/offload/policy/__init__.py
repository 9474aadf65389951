"""Decides what leaves the device and what comes back, and when.

A policy only answers. The runtime tells it of each event, gets back a list of orders, and carries
them out. ``base`` defines the questions; ``layer_count``, ``manual`` and ``budget`` answer them.

The other files serve the budget, each of whose passes is ``planned``. ``calibration`` keeps the
``profile`` that a first step measured, ``prediction`` resizes that to another batch, and
``planning`` looks up the plan. ``capped`` and ``residency`` hold the cap whether or not the plan
fits. For "auto", ``limiter`` finds that cap, from the step's other ``needs``, its ``gradients``
and a ``margin``.
"""
