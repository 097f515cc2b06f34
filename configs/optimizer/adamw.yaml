name: adamw  # any first-order optimizer of timm.optim
lr: 4.0e-3
weight_decay: 0.05
warmup_fraction: 0.25  # the fraction of the run over which the rate rises; it then falls along a cosine
label_smoothing: 0.1
layer_decay: null  # each layer's rate over that of the layer after it, such as 0.8
ema_decay: null  # validate and keep a moving average of the weights, such as 0.999
new_tap_rate: 0.03  # the rate of the taps that model.kernel_size adds, over that of the others
