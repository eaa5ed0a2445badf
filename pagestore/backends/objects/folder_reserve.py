"""The reserve: room that a shared folder keeps back, because it must write a little before it can delete anything.

It is made of many small files. So it helps under a quota of files too, and can be taken back piece by piece.
"""

import os
from contextlib import suppress

from pagestore.backends.objects.folder_files import Files, discard, names_in

RESERVE = "reserve"

_PIECES = tuple(map(str, range(32)))  # A collector stamps 16 heads at once, and writes a few files besides.
_PIECE_BYTES = 16 << 10


def keep_reserve(files: Files, base: str) -> None:
    """Make the pieces that are missing, until the room runs out."""
    folder = f"{base}/{RESERVE}"
    with suppress(OSError):
        if not (names := names_in(files, folder)):
            files.mkdir(folder)
        for piece in _PIECES:
            if piece not in names:
                with suppress(FileExistsError):
                    files.occupy(f"{folder}/{piece}", os.urandom(_PIECE_BYTES))  # Some filesystems compress zeros.


def spend_reserve(files: Files, base: str) -> None:
    """Remove all the pieces."""
    discard(files, *(f"{base}/{RESERVE}/{piece}" for piece in _PIECES))
