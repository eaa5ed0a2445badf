"""Room that a shared folder keeps back, since it must write records before it can delete anything."""

import os
from contextlib import suppress

from pagestore.backends.objects.folder_files import Files, discard, names_in

RESERVE = "reserve"
RESERVE_BYTES = 256 << 10
RESERVE_FILES = 24  # A collector stamps 16 heads at once, and writes a few files besides.


def keep_reserve(files: Files, base: str) -> None:
    """Make what is lacking of it, as far as there is room."""
    folder = f"{base}/{RESERVE}"
    with suppress(OSError):
        if not (names := names_in(files, folder)):
            files.mkdir(folder)
        for number in range(1, RESERVE_FILES):
            if str(number) not in names:
                with suppress(FileExistsError):
                    files.occupy(f"{folder}/{number}")
        if "0" not in names:
            files.write(f"{folder}/0", os.urandom(RESERVE_BYTES))  # Random, since some filesystems compress.


def spend_reserve(files: Files, base: str) -> bool:
    """Whether there was any."""
    folder = f"{base}/{RESERVE}"
    names = {str(number) for number in range(RESERVE_FILES)}.intersection(names_in(files, folder))
    discard(files, *(f"{folder}/{name}" for name in sorted(names)))
    return bool(names)
