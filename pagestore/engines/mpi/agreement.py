"""How the policies of a job's ranks come to save at the same steps, and to stop at the same one."""

import threading
from typing import Any, NamedTuple, Self

import numpy as np

from pagestore.engines.mpi.ranks import wait_for
from pagestore.errors import UsageError
from pagestore.surroundings import lockstep

PATIENCE_SECONDS = 60.0

_WHAT_TO_DO = (
    "If the ranks run one simulation, save it with pagestore.engines.mpi.Group, and ask the policy on all of them "
    "after each step. If each runs its own, or only one saves, use CheckpointPolicy(..., comm=False)"
)

_group_comm: Any = None  # that of the last `Group` in this process
_have_parted = False  # whether the ranks of the world have shown that they run loops of their own
_unanswered: list[object] = []  # MPI may still write to these buffers


class Vote(NamedTuple):
    """One rank's wishes or, as the greatest of each, those of all."""

    step: int = 0
    earliest: int = 0  # the step with its bits inverted, so that the greatest tells the least
    save: int = 0
    stop_signal: int = 0
    has_left: int = 0
    goes_on: int = 0


def note_group(comm: Any) -> None:
    global _group_comm
    _group_comm, lockstep.ranks = comm, 0


class Agreement:
    """Nobody has said that the ranks of the world take their steps together, so there it is `presumed` with care."""

    def __init__(self, comm: Any, *, is_presumed: bool) -> None:
        self._comm = comm
        self._is_presumed = is_presumed

    @classmethod
    def over(cls, comm: Any) -> Self | None:
        """Without `comm`, over a group's ranks or else the world's. None if there are no others to agree with."""
        from mpi4py import MPI

        if not MPI.Is_initialized() or MPI.Is_finalized():
            return None
        given = comm or _group_comm  # One that has been freed is false.
        if not given and (_have_parted or threading.current_thread() is not threading.main_thread()):
            return None
        chosen = given or MPI.COMM_WORLD
        if not given and lockstep.ranks_when_saved not in (0, chosen.Get_size()):
            raise UsageError(
                f"the run that was resumed was saved by one of {lockstep.ranks_when_saved} MPI ranks which stepped "
                f"together, so it may be the wrong part for a job of {chosen.Get_size()}. {_WHAT_TO_DO}"
            )
        return cls(chosen, is_presumed=not given) if chosen.Get_size() > 1 else None

    def vote(self, step: int, save: bool, stop_signal: int) -> Vote | None:
        """None if another rank has ended its loop, and so each decides for itself from now on."""
        result = self._greatest(Vote(step, ~step, save, stop_signal, goes_on=1))
        if result is None:
            raise UsageError(
                f"this job has several MPI ranks, and after {PATIENCE_SECONDS:g} seconds not all have asked a "
                f"CheckpointPolicy about step {step}. {_WHAT_TO_DO}"
            )
        if result.has_left:
            return None
        if result.step != ~result.earliest:
            raise UsageError(
                f"the MPI ranks are at different steps, from {~result.earliest} to {result.step}. {_WHAT_TO_DO}"
            )
        return result

    def leave(self) -> None:
        if self._is_presumed:
            self._greatest(Vote(has_left=1))

    def _greatest(self, vote: Vote) -> Vote | None:
        from mpi4py import MPI

        global _have_parted
        votes = np.array(vote, np.int64)
        request = self._comm.Iallreduce(MPI.IN_PLACE, votes, MPI.MAX)
        if not wait_for(request, PATIENCE_SECONDS if self._is_presumed else None):
            _unanswered.append((request, votes))
            _have_parted = True
            return None
        result = Vote(*votes.tolist())
        _have_parted |= bool(result.has_left and result.goes_on)
        lockstep.ranks = self._comm.Get_size() if self._is_presumed and not _have_parted else 0
        return result
