wandb: online
project: qat
