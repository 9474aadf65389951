"""Answers the questions of ``base`` with orders: what leaves, what comes back, and when."""
