"""Decides what leaves the device and what comes back, and when.

A policy only answers. The runtime tells it of each event, gets back a list of orders, and carries
them out. ``base`` defines the questions; ``layer_count``, ``manual`` and ``budget`` answer them.

The other files serve a budget, each of whose passes is ``planned``. ``calibration`` keeps what was
measured, ``planning`` looks up the plan, ``pacing`` times its offloads, and ``capped`` holds the
cap whether or not it fits. ``activation_limit`` finds the cap for "auto" from the device's
``memory``, and ``fitting`` joins a model to the plan for a whole step.
"""
