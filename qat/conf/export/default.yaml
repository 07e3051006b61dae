tolerance: null
metric_tolerance: 0.01
max_drop: 0.05
