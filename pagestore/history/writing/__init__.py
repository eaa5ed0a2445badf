"""How a run changes: open stores, runs and commits, and the forking and resuming that are built on them."""
