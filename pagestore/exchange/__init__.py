"""States as files that people edit, and runs as files that they share."""

from pagestore.exchange.correction import Change, Correction, edit
from pagestore.exchange.files import export, import_run, read_state, write_state
from pagestore.maintenance.packed_file import PackedFile
from pagestore.maintenance.packing import PackReport

__all__ = [
    "Change",
    "Correction",
    "PackReport",
    "PackedFile",
    "edit",
    "export",
    "import_run",
    "read_state",
    "write_state",
]
