"""Collects a store's garbage: the same as `pagestore gc`."""

import sys

from pagestore.cli import main

if __name__ == "__main__":
    main(["gc", *sys.argv[1:]], prog_name="pagestore")
