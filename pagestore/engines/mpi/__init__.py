"""One checkpoint from all the ranks of an MPI job. See docs/clusters.md."""

from pagestore.engines.mpi.blocks import Block
from pagestore.engines.mpi.group import Group

__all__ = ["Block", "Group"]
