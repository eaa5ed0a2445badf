from tests.backends.s3.conftest import no_waiting, small_packs

__all__ = ["no_waiting", "small_packs"]
