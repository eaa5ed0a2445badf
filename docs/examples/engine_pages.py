"""An engine with its own page format, a tile map under one index page, that uses pagestore as its page provider."""

import sys

from blake3 import blake3

import pagestore

DOMAIN = "tilemap/1"


def page_id(data: bytes) -> bytes:
    return blake3(DOMAIN.encode() + b"\0" + data).digest()


class TileMap:
    def __init__(self, tiles: list[bytes]) -> None:
        self.tiles = tiles

    def archive_roots(self, pages: pagestore.EnginePages) -> dict[str, pagestore.PageRoot]:
        ids = [page_id(tile) for tile in self.tiles]
        for tile, tile_id in zip(self.tiles, ids, strict=True):
            pages.put(DOMAIN, tile, id=tile_id)
        # The index is opaque to pagestore, so its links are given as well. That is all that gc and verify need.
        return {"index": pagestore.PageRoot(pages.put(DOMAIN, b"".join(ids), links=ids))}

    @classmethod
    def read(cls, pages: pagestore.StatePageProvider, index_id: str) -> "TileMap":
        index = pages.get(index_id)
        return cls([pages.get(index[at : at + 32]) for at in range(0, len(index), 32)])


def main(location: str) -> None:
    with pagestore.open(location) as store:
        run = store.run("world")
        world = TileMap([b"grass" * 100] * 8)
        run.add_participant("map", world)
        for turn in range(5):
            world.tiles[turn] = b"road %d" % turn
            run.save({"turn": turn})
        run.prune(keep_last=2)
        store.gc()

        restored = TileMap.read(store.pages, run.checkpoint().archives["map/index"].id)
        print("restored the same map:", restored.tiles == world.tiles)
        print("verified:", store.verify().ok)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "memory://")
