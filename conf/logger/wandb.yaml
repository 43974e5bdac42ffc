# Its settings are in the `wandb` block.
wandb: true
