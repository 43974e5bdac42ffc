# Your own nn.Module, in model.module.
module: {}
