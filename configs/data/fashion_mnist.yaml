# All of Fashion-MNIST: 60,000 images to train on, and its 10,000 test images for validation.
name: fashion_mnist
root: null  # a folder with the four IDX files; null: download them
batch_size: 64
num_workers: 0
image_size: 56  # a side, or [height, width]; null: the model's own
crop_pct: 1.0  # the fraction of each side that evaluation keeps; null: the model's own
min_crop_area: 0.85  # training crops keep between this fraction of the area and all of it
flip_probability: 0.5
vertical_flip_probability: 0.0
color_jitter: 0.0
auto_augment: null  # a policy of timm's, such as rand-m9-mstd0.5-inc1
class_weights: null  # of the loss: balanced, a list, or a mapping such as {cat: 5}
balanced_sampling: false  # draw each class equally often
