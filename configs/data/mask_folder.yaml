# For segmentation: images/ beside masks/, or ADE20K, Cityscapes or Pascal VOC as they come. data=folder means this too.
name: mask_folder
root: null
batch_size: 8
num_workers: -1  # -1: for a GPU, the cores that its rank can spare; for the CPU, 2
classes: null  # a file of names, or of names with colours; null: classes.txt in the root, or else count them
ignore_label: null  # a mask value, or a class's name, to ignore besides the one value past the last class
first_label: null  # the mask value of the first class, below which all is ignored; null: 0, and 1 for ADE20K
short_side: null  # scale each image to this first; null: keep its size, or in evaluation do as training did
image_size: null  # of the crops: a side, or [height, width]; null: what fits the usual image, up to 512
samples_per_epoch: null  # crops; null: one of each image
scale_range: [0.7, 1.8]  # each crop is enlarged by a factor in between
flip_probability: 0.5
vertical_flip_probability: 0.0
color_jitter: 0.3  # the largest change of brightness, contrast and saturation
dice_weight: 0.0  # of the Dice loss, beside cross-entropy's 1
window: null  # a larger image is scored in windows of this size; null: twice the crop, or as training did
window_overlap: null  # the share of a window that its neighbour covers too; null: 0.25, or as training did
val_fraction: 0.1  # the share that training holds out of data with no split
held_out: false  # evaluation of such data: score only that share
