"""Stage 1 of an export: captures the model as one graph with markers, which every format starts from."""
