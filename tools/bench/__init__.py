"""Benchmarks that time pagestore beside its peers in one run. Start them with `python -m tools.bench`."""
