"""Runs as people look through them: as tables, in xarray, and in notebooks."""
