"""A run's folder: its record, its plan, its checkpoints and what it keeps for its report."""
