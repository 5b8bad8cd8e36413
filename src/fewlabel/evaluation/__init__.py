"""The papers' evaluation protocols."""
