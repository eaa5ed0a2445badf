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

_WHICH_GROUP = (
    "This process has made Groups over different ranks, so name those that take this loop's steps together with "
    "CheckpointPolicy(..., comm=)"
)

_group_comms: dict[frozenset[int], Any] = {}  # those of this process's groups, by their ranks in the world
_have_parted = False  # whether the ranks of the world have shown that they run loops of their own
_unanswered: list[object] = []  # votes that timed out, kept alive since MPI may still write to their buffers


class Vote(NamedTuple):
    """One rank's wishes or, as the greatest of each, those of all."""

    step: int = 0
    earliest: int = 0  # the step with its bits inverted, so that the greatest tells the least
    save: int = 0
    stop_signal: int = 0
    has_left: int = 0
    goes_on: int = 0


def note_group(comm: Any) -> None:
    """Remember the communicator of a new `Group`, so that a policy with no `comm=` agrees over the same ranks."""
    lockstep.ranks = 0
    if hasattr(comm, "Get_group"):
        from mpi4py import MPI

        group, world = comm.Get_group(), MPI.COMM_WORLD.Get_group()
        _group_comms[frozenset(MPI.Group.Translate_ranks(group, range(comm.Get_size()), world))] = comm
        group.Free()
        world.Free()


def _widest_group() -> tuple[Any, bool]:
    """The communicator that has the ranks of all groups, if there is a group, and whether there are narrower ones."""
    members = [ranks for ranks, comm in _group_comms.items() if comm]  # One that has been freed is false.
    if not members:
        return None, False
    widest = max(members, key=len)
    if not all(ranks is widest or ranks < widest for ranks in members):
        raise UsageError(f"a CheckpointPolicy cannot tell which MPI ranks to agree with. {_WHICH_GROUP}")
    return _group_comms[widest], len(members) > 1


class Agreement:
    """The votes by which the `CheckpointPolicy` of each rank comes to the same answer as the others.

    With no `Group` and no `comm=`, it `is_presumed` that all ranks of the world take their steps together. With several
    groups, the widest is taken. Either guess may be wrong, so then no rank waits longer than `PATIENCE_SECONDS`.
    """

    def __init__(self, comm: Any, *, is_presumed: bool, is_one_of_several: bool) -> None:
        self._comm = comm
        self._is_presumed = is_presumed
        self._patience = PATIENCE_SECONDS if is_presumed or is_one_of_several else None
        self._advice = _WHICH_GROUP if is_one_of_several else _WHAT_TO_DO

    @classmethod
    def over(cls, comm: Any) -> Self | None:
        """Without `comm`, over the widest group's ranks or else the world's. None if there are no others."""
        from mpi4py import MPI

        if not MPI.Is_initialized() or MPI.Is_finalized():
            return None
        given, is_one_of_several = (comm, False) if comm else _widest_group()
        if not given and (_have_parted or threading.current_thread() is not threading.main_thread()):
            return None
        chosen = given or MPI.COMM_WORLD
        if not given and lockstep.ranks_when_saved not in (0, chosen.Get_size()):
            raise UsageError(
                f"the run that was resumed was saved by one of {lockstep.ranks_when_saved} MPI ranks which stepped "
                f"together, so it may be the wrong part for a job of {chosen.Get_size()}. {_WHAT_TO_DO}"
            )
        return (
            cls(chosen, is_presumed=not given, is_one_of_several=is_one_of_several) if chosen.Get_size() > 1 else None
        )

    def vote(self, step: int, save: bool, stop_signal: int) -> Vote | None:
        """The wishes of all ranks at this step. None if another rank has ended its loop, and each now decides alone."""
        result = self._greatest(Vote(step, ~step, save, stop_signal, goes_on=1))
        if result is None or (result.has_left and not self._is_presumed):
            when = "some have left the loop, so" if result else f"after {PATIENCE_SECONDS:g} seconds"
            raise UsageError(
                f"this job has several MPI ranks, and {when} not all have asked a CheckpointPolicy about step {step}. "
                f"{self._advice}"
            )
        if result.has_left:
            return None
        if result.step != ~result.earliest:
            raise UsageError(
                f"the MPI ranks are at different steps, from {~result.earliest} to {result.step}. {self._advice}"
            )
        return result

    def leave(self) -> None:
        """Tell the ranks that may still be in their loops that this one has ended."""
        if self._is_presumed:
            self._greatest(Vote(has_left=1))

    def last_signal(self, stop_signal: int) -> int:
        """After a loop: the signal to stop that any rank has had since the last vote, or 0."""
        result = self._greatest(Vote(stop_signal=stop_signal, has_left=1))
        return result.stop_signal if result else stop_signal

    def _greatest(self, vote: Vote) -> Vote | None:
        """Each field's greatest value among the ranks, or None if some rank did not vote in time."""
        from mpi4py import MPI

        global _have_parted
        votes = np.array(vote, np.int64)
        request = self._comm.Iallreduce(MPI.IN_PLACE, votes, MPI.MAX)
        if not wait_for(request, self._patience):
            _unanswered.append((request, votes))
            _have_parted = True
            return None
        result = Vote(*votes.tolist())
        _have_parted |= bool(result.has_left and result.goes_on)
        lockstep.ranks = self._comm.Get_size() if self._is_presumed and not _have_parted else 0
        return result
