"""Checks the arguments of both ways in, and tells an engine where layers begin and end."""
