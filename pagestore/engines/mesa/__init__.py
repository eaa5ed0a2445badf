"""Checkpoints of Mesa models, with their results as plain columns that any reader can load."""

from pagestore.engines.mesa.attaching import attach
from pagestore.engines.mesa.checkpoints import load, save
from pagestore.engines.mesa.internals import reseed

__all__ = ["attach", "load", "reseed", "save"]
