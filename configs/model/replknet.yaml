name: replknet_nano  # or replknet_31b, replknet_31l, replknet_xl
pretrained: false
checkpoint: null  # weights to start from: an official file, a timm file or one of ours
arguments: {}  # for the constructor, as in +model.arguments.drop_path_rate=0.1
