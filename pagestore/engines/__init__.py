"""What plugs pagestore in under a simulation engine."""

from pagestore.engines.policy import CheckpointPolicy

__all__ = ["CheckpointPolicy"]
