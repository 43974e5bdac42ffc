# Loshchilov and Hutter 2019, "Decoupled Weight Decay Regularization". The defaults of optim.needs are its own.
name: adamw
