"""Reads stored values: as a lazy tree, and as live objects."""
