"""Holds the bytes that leave the device, in pinned memory or in a file, and does the copies."""
