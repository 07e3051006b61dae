# Any argument of Lightning's Trainer may be added.
max_epochs: 10
accelerator: auto
devices: 1
log_every_n_steps: 10
enable_model_summary: false
