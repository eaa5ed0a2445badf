"""Timing, sizing, checking and printing, for all the benchmarks."""

import gc
import os
import pickle
import platform
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from blake3 import blake3


def timed(action: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[float, Any]:
    """Seconds and the result. A young collection that the call left due is charged to it."""
    start = time.perf_counter()
    result = action(*arguments, **options)
    if gc.get_count()[0] > gc.get_threshold()[0]:
        gc.collect(0)
    return time.perf_counter() - start, result


def digest(state: Any) -> bytes:
    """A fingerprint of values, types and order that owes nothing to pagestore."""
    hasher = blake3()
    pickler = pickle.Pickler(
        SimpleNamespace(write=hasher.update), 5, buffer_callback=lambda buffer: hasher.update(buffer.raw()) and None
    )
    pickler.fast = True  # Without the memo, equal states give equal bytes.
    pickler.dump(state)
    return hasher.digest()


def graph_digest(state: Any) -> bytes:
    """Like `digest`, for a state with cycles. It covers what is shared too, apart from text."""
    hasher = blake3()

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            return zlib.crc32(value.encode()) if type(value) is str else None

    Pickler(SimpleNamespace(write=hasher.update), 5).dump(state)
    return hasher.digest()


def require(condition: object, failure: str) -> None:
    if not condition:
        raise SystemExit(f"the benchmark is void: {failure}")


def disk_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def ms(seconds: float) -> str:
    milliseconds = seconds * 1000
    return f"{milliseconds:,.0f} ms" if milliseconds >= 10 else f"{milliseconds:.2g} ms"


def mb(size: float) -> str:
    return (
        f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:,.0f} kB" if size >= 1e4 else f"{size / 1e3:,.2f} kB"
    )


def times(ratio: float) -> str:
    return f"{ratio:,.0f}×" if ratio >= 20 else f"{ratio:.1f}×" if ratio >= 3 else f"{ratio:.2f}×"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Rows appear as they are measured."""
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|", flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


def machine() -> str:
    return f"{os.cpu_count()} cores, {platform.machine()}, {platform.system()}, Python {platform.python_version()}"
