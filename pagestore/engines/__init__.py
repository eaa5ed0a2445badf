"""What plugs pagestore in under a simulation engine.

`Driver` records, replays and branches a step function (docs/driver.md), and `CheckpointPolicy` tells a loop of your own
when to save. `Ensemble` runs many forks of one warm-up (docs/ensembles.md). The subpackages `mesa` and `mpi` are
imported separately, since they need Mesa and mpi4py.
"""

from pagestore.engines.context import Context
from pagestore.engines.divergence import Divergence, DivergenceError, find_divergence
from pagestore.engines.driver import Driver
from pagestore.engines.ensemble import Ensemble, EnsembleError, table
from pagestore.engines.inputs import SourceError
from pagestore.engines.policy import CheckpointPolicy
from pagestore.engines.recorded import Input, recorded_inputs
from pagestore.engines.scenario import Choice

__all__ = [
    "CheckpointPolicy",
    "Choice",
    "Context",
    "Divergence",
    "DivergenceError",
    "Driver",
    "Ensemble",
    "EnsembleError",
    "Input",
    "SourceError",
    "find_divergence",
    "recorded_inputs",
    "table",
]
