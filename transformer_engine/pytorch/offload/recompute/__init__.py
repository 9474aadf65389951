"""Making a dropped tensor again: what could be replayed, the proof, and the replay itself.

A layer's ``tape`` lists its steps: the ``operators`` that it ran, and what our modules offered.
``verified`` proves them in the first pass. ``candidates`` describes them for the planner, and turns
those that it picked into a ``replay``, which ``checksums`` holds to the forward's values. The
recorder and the observer call this folder.
"""
