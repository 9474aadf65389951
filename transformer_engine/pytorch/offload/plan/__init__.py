"""Turns plain records into plans. Nothing here has state or imports torch."""
