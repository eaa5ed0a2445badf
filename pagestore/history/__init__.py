"""What a run keeps besides state: its checkpoints, journal, decisions, archives, environment and effects."""
