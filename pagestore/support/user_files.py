"""Opens users' files: new ones appear whole or not at all, and the system's errors become ours."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from pagestore.errors import BackendError, NotFoundError, UsageError

FileName: TypeAlias = str | os.PathLike[str]


@contextmanager
def file_errors(file: Path, verb: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        what = f"file {str(file)!r}" if verb == "read" else f"folder {str(file.parent)!r} to write {file.name!r} in"
        raise NotFoundError(f"there is no {what}") from None
    except IsADirectoryError:
        raise UsageError(f"{str(file)!r} is a folder; name a file") from None
    except OSError as error:
        raise BackendError(f"cannot {verb} {str(file)!r}: {error.strerror or error}") from None


def open_existing(file: Path) -> BinaryIO:
    with file_errors(file, "read"):
        if file.exists() and not (file.is_file() or file.is_dir()):
            raise UsageError(f"{str(file)!r} is a pipe or a device; save it as a file first")
        return file.open("rb")


@contextmanager
def new_file(file: Path, *, overwrite: bool) -> Iterator[BinaryIO]:
    """An empty file, open for reading too, that takes the name when the block ends without an error."""
    taken = UsageError(f"{str(file)!r} already exists; choose another name, or pass --overwrite (overwrite=True)")
    with file_errors(file, "write"):
        if file.exists() and not file.is_file():
            raise UsageError(f"{str(file)!r} is a folder or a device; name a file")
        if not overwrite and os.path.lexists(file):
            raise taken
        draft = file.with_name(f".pagestore-{os.urandom(8).hex()}.part")
        try:
            with draft.open("x+b") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            if not overwrite:
                try:
                    os.link(draft, file)  # Unlike a rename, it fails if the name was taken meanwhile.
                    return
                except OSError:  # Or the filesystem has no links.
                    if os.path.lexists(file):
                        raise taken from None
            draft.replace(file)
        finally:
            with suppress(FileNotFoundError):
                draft.unlink()
