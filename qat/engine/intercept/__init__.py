"""Stage 2: seeing each op of a forward pass, and knowing which module it runs in."""
