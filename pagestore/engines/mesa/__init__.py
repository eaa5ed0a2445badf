"""Checkpoints of Mesa models, with their results as plain columns that any reader can load. See docs/mesa.md."""

import mesa

if not mesa.__version__.startswith("3."):
    raise ImportError(
        f"pagestore.engines.mesa works with Mesa 3.3 to 3.5, and this is Mesa {mesa.__version__}, whose models are "
        'built differently; run pip install "mesa>=3.3,<4"'
    )

from pagestore.engines.mesa.attaching import attach
from pagestore.engines.mesa.checkpoints import load, save
from pagestore.engines.mesa.internals import reseed

__all__ = ["attach", "load", "reseed", "save"]
