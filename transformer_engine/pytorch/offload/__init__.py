"""Implements the offload engine, which works on any ``nn.Module``. Its API is ``cpu_offload``.

A folder imports only the folders that are listed below it. docs/architecture.md has the glossary.

frontend   checks arguments, and marks where passes and layers begin and end
runtime    packs and unpacks saved tensors, and carries out the policy's orders
report     describes a pass as a table, a dict, a picture or a warning
policy     decides what to offload, drop, evict and prefetch, and when
profiling  measures and predicts the sizes and times of a pass
tiling     computes the loss, and other parts that treat each token alone, in tiles
recompute  verifies and runs replays
params     moves weights, gradients and optimizer state
tensors    moves one saved storage, and counts the bytes
plan       finds the best plan from plain records
stores     holds offloaded bytes in pinned memory and on the disk
platform   wraps the device, and holds small tools
"""
