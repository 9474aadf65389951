"""The offload engine. It works on any ``nn.Module``, and is private: see ``cpu_offload``.

A folder imports only the folders that are listed below it. docs/architecture.md has the glossary.

frontend   checks arguments, and marks where passes and layers begin and end
runtime    packs and unpacks saved tensors, and carries out the policy's orders
report     describes a pass as a table, a dict, a picture or a warning
policy     decides what to send, drop, evict and fetch, and when
tiling     computes the loss, and other parts that treat each token alone, in tiles
recompute  proves and runs replays
state      weights, gradients and optimizer state that leave the device
tensors    one storage, where it is, and the bytes counted
plan       finds the best plan from plain records
stores     where bytes go: pinned memory and the disk
platform   the device, and small tools
"""
