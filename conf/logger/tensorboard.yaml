tensorboard:
  dir: null
