wandb: disabled
