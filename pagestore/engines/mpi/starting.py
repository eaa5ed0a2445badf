"""On every rank: calls `init`, and notes what that did, which a resumed job must tell from what the run did."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pagestore.engines.mpi.blocks import BlockLayout
from pagestore.engines.mpi.outline import StateOutline
from pagestore.errors import UsageError
from pagestore.history.writing.launching import first_state
from pagestore.history.writing.open_run import OpenRun
from pagestore.surroundings import generators
from pagestore.surroundings.generators import State
from pagestore.surroundings.keeper import is_plain


class RankStart(NamedTuple):
    """What rank 0 is told of a rank's first state."""

    run_name: str
    layout: BlockLayout
    checksums: dict[str, int]  # of the process-wide generators


class FirstState:
    """Calls `init` on this rank.

    Attributes:
        state: What it returned.
        outline: The outline of that state, and of the plain class attributes that `init` set.
        streams: Where it left the process-wide generators.
        moved: The names of the generators that it seeded or drew from.
        fork_seeds: A seed for each generator, from this process's stream before `init`, for `reseed_for_a_fork`.
    """

    def __init__(self, run: OpenRun, init: Callable[[], Any], allow_pickle: bool) -> None:
        if not callable(init):
            raise UsageError("resume takes a function that builds this rank's first state")
        self._run_name = run.name
        self.fork_seeds: dict[str, int] = {}

        def noting_streams() -> Any:
            self._streams_before = generators.read_all()
            for name, generator in generators.process_wide().items():
                # A stream that is under way may be the same in every fork's process, as after resuming their parent.
                fork = "" if generators.is_just_seeded(generator) else run.name
                self.fork_seeds[name] = generators.derived_seed(generators.checksum(self._streams_before[name]), fork)
            return init()

        self.state = first_state(run, noting_streams)
        self.streams = generators.read_all()
        self.moved = [name for name, stream in self.streams.items() if stream != self._streams_before.get(name)]
        (watch := run.author.keeper.watch).look()
        settings = {".".join(place): value for place, value in watch.values().items() if is_plain(value)}
        self.outline = StateOutline(self.state, settings, allow_pickle)

    def start(self) -> RankStart:
        checksums = {name: generators.checksum(stream) for name, stream in self.streams.items()}
        return RankStart(self._run_name, self.outline.layout(), checksums)

    def reseed_for_a_fork(self, seeds: dict[str, int]) -> dict[str, State]:
        """In a fork, reseed the generators that `init` has set, since the parent began with those very streams.

        The fork of a run without MPI does not call `init`, and so has its process's own streams. Here `seeds`, which
        are rank 0's `fork_seeds`, stand for those. Ranks that `init` seeded alike still draw alike, and others do not.
        It returns the states of all the generators.
        """
        for name in self.moved:
            seed = generators.derived_seed(seeds.get(name, self._run_name), generators.checksum(self.streams[name]))
            generators.seed(generators.process_wide()[name], seed)
        return generators.read_all()


def streams_by_rank(starts: Sequence[RankStart]) -> set[str]:
    """The process-wide generators that the ranks have set up differently."""
    first = starts[0].checksums
    return {name for start in starts for name, checksum in start.checksums.items() if checksum != first.get(name)}
