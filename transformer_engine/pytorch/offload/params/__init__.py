"""Offloads what outlives a pass: weights, gradients and optimizer state.

Note [One rule]
An offloaded tensor behaves as the device tensor that it stands for. It says that it is on the
device, any thread may use it, and what is made from it and is as large is offloaded too.
"""
