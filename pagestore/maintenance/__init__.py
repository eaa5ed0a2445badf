"""Work on a store as a whole: verify, repair, salvage, copy, packed files and reports of size."""
