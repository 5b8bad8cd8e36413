"""Recipes, and the choice of one from the data and the machine."""
