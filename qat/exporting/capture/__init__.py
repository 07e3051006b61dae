"""Step 1 of an export: the model as one graph with markers, which every format starts from."""
