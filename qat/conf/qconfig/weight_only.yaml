scheme: weight_only
