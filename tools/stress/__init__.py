"""Seeded, bounded scenarios that put a store under faults. See `python -m tools.stress --help`."""
