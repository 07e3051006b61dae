# W&B writes into the run folder, and sends nothing.
wandb: offline
