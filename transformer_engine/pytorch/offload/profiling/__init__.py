"""Finds out how much memory and time a model's layers take, for the planners."""
