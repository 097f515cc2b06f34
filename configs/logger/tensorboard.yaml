# TensorBoard events beside the CSV file.
tensorboard: true
