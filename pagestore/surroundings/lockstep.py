"""Whether this process is one of several MPI ranks that step together, each with a run of its own.

Such a run may hold only a part of a simulation, which is the wrong part for another number of ranks.
"""

ranks = 0
"""How many step together now, as a `CheckpointPolicy` has found. Checkpoints keep it."""

ranks_when_saved = 0
"""What the checkpoint that this process last resumed has kept."""
