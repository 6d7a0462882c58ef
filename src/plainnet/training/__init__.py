"""Recipes, the one training loop, and the run folder."""
