"""What a run keeps besides state: its checkpoints, journal, decisions, archives, environment and effects.

A run is one head, whose value is a `Timeline`. That holds a `Log` of each kind of record. A `View` is the run as of one
version of its head, and every read goes through one. The modules here read a timeline or work out a changed one, and
those in `writing` commit it.
"""
