"""Checks a store for damage: the same as `pagestore verify`."""

import sys

from pagestore.cli import main

if __name__ == "__main__":
    main(["verify", *sys.argv[1:]], prog_name="pagestore")
