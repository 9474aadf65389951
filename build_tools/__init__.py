"""Helpers that setup.py and the wheel scripts share."""
