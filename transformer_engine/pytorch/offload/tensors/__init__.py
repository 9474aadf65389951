"""Tracks where each storage is, and counts the bytes."""
