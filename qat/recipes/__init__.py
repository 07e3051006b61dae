"""Whole experiments, chosen with `recipe=NAME`."""
