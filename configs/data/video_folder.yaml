# A folder per class with videos or folders of frames, under train/ and val/ or with no split.
name: video_folder
root: null
batch_size: 8  # clips
num_workers: 2
frames: null  # of a clip; null: the model's own
frame_stride: null  # the time between them, in frames of a video at 30 fps; null: the model's own
image_size: null  # null: the model's own sizes for training and for evaluation
min_crop_area: 0.5  # training crops keep between this fraction of the largest square
max_crop_area: 1.0  # and this one
flip_probability: 0.0  # raise it only if a mirror leaves every class what it is
clips: 3  # evaluation averages this many clips, spread over the video,
crops: 3  # each under this many crops, spread along the longer side
shuffle_frames: false  # to see how much a model relies on their order
val_fraction: 0.1  # the share that training holds out of data with no split
held_out: false  # evaluation of such data: score only that share
class_weights: null  # of the loss: balanced, a list, or a mapping such as {cat: 5}
balanced_sampling: false  # draw each class equally often
