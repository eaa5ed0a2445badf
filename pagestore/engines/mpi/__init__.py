"""One checkpoint from all the ranks of an MPI job. See docs/clusters.md.

In a save, each rank takes its state apart (`outline`) and tells rank 0 what it holds. Rank 0 matches the blocks up into
global arrays (`blocks`) and finds the values that differ by rank (`merging`). Each rank then writes its own pages, and
rank 0 commits one state that links to them all (`saving`).

In a resume, each rank calls `init` (`starting`). Rank 0 chooses how the arrays are divided (`divisions`), refuses
values that were made for another number of ranks (`resizing`), and plans every rank's reads (`planning`), which the
ranks carry out (`restoring`). All messages go through `ranks`.
"""

from pagestore.engines.mpi.blocks import Block
from pagestore.engines.mpi.group import Group

__all__ = ["Block", "Group"]
