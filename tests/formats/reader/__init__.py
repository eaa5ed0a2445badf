"""A reader of stores that is written from the manual's format pages alone, and imports nothing of pagestore."""
