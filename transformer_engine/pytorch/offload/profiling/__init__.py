"""Finds out how much memory and time a model's layers take, for the planner.

``profile`` turns a measured pass into plain records, and ``prediction`` resizes those to another
batch. ``working_memory`` measures what a pass allocates besides its saved tensors.
``layer_memory`` knows the peak of one layer, which before the first pass comes from ``fake_pass``.
"""
