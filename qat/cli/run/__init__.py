"""A training run: its folder, its ranks and its fit."""
