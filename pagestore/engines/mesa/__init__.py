"""Checkpoints of Mesa models: plain attributes as columns that any reader can load, and a pickle of the rest."""

from pagestore.engines.mesa.attaching import attach
from pagestore.engines.mesa.checkpoints import load, save
from pagestore.engines.mesa.internals import reseed

__all__ = ["attach", "load", "reseed", "save"]
