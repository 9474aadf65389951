"""Defines the placeholder for the paged key-value cache."""

from .base import Placeholder


class PagedKVCacheManager(Placeholder):
    """This class is not supported. No ``cache_manager`` is an instance of it."""

    _instead = "Use InferenceParams with is_paged=False."
