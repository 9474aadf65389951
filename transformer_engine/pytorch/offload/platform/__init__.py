"""Wraps the device, and holds the small tools that every other folder may use."""
