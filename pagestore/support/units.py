"""Sizes and counts as people read them."""


def size(count: float) -> str:
    """Bytes, as in "812 B" and "1.5 MiB"."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(count) < 1023.95 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def plural(count: int, noun: str) -> str:
    """As in "1 page" and "2,048 pages"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
