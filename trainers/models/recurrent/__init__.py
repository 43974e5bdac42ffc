"""The layers of a hybrid that carry a state from token to token: convolutions, linear attention and Mamba-2."""
