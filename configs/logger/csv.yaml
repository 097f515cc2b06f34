tensorboard: false
