"""The backends on this machine, LMDB and memory: one design over an ordered, transactional table."""
