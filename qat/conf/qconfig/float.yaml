# Plain float training, with no export: a baseline, or a checkpoint for init_from.
scheme: float
