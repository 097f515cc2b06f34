# A folder per class, under train/ and val/ or with no split.
name: folder
root: null
batch_size: 32
num_workers: -1  # -1: for a GPU, the cores that its rank can spare; for the CPU, 2
image_size: null  # a side, or [height, width]; null: the model's own
crop_pct: null  # the fraction of each side that evaluation keeps; null: the model's own
min_crop_area: 0.4  # training crops keep between this fraction of the area and all of it
flip_probability: 0.5
vertical_flip_probability: 0.0
color_jitter: 0.0  # the largest change of brightness, contrast and saturation; timm skips it with auto_augment
auto_augment: null  # a policy of timm's, such as rand-m9-mstd0.5-inc1
val_fraction: 0.1  # the share that training holds out of data with no split
held_out: false  # evaluation of such data: score only that share
class_weights: null  # of the loss: balanced, a list, or a mapping such as {cat: 5}
balanced_sampling: false  # draw each class equally often
