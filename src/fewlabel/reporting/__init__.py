"""A run's report: one HTML file that says how far to trust the model, and shows why."""
