"""`python -m pagestore` is the `pagestore` command."""

from pagestore.cli import main

main(prog_name="pagestore")
