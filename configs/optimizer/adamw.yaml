name: adamw  # any first-order optimizer of timm.optim
lr: 4.0e-3
weight_decay: 0.05
momentum: null  # null: 0.9, for an optimizer that has one
betas: null  # null: the optimizer's own. Add any other argument, as in +optimizer.eps=1e-6
warmup_fraction: 0.25  # the fraction of the run over which the rate rises
schedule: cosine  # then: cosine, tanh, poly, step, multistep, wsd, rsqrt or constant
schedule_arguments: {}  # timm's, as in +optimizer.schedule_arguments.min_lr=1e-5
label_smoothing: 0.1
auxiliary_weight: 0.4  # of the loss of each auxiliary output
layer_decay: null  # each layer's rate over that of the layer after it, such as 0.8
backbone_rate: 1.0  # the rate of all but the classifier or the segmentation heads, over theirs
ema_decay: null  # validate and keep a moving average of the weights, such as 0.999
new_tap_rate: 0.03  # the rate of the taps that model.kernel_size adds, over that of the others
