# Any torch.optim.Optimizer. To set optim._target_ is enough to choose this.
name: custom
