tolerance: null
metric_tolerance: 0.001
max_drop: 0.005
