"""Finds a model on disk or on the hub, and caches it."""
