"""Shows and compares runs, checkpoints and their records, without the classes of the values in them."""
