"""Holds the norm, linear map and activation that the fused modules share.

None of them knows of autograd.
"""
