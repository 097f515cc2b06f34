# For interpolators: a video, or a folder of videos and of folders of frames.
defaults:
  - generated_motion
  - _self_

name: videos
num_workers: 2
image_size: 192
samples_per_epoch: null
frame_gaps: [1, 2]
weigh_by_area: false  # draw each triplet in proportion to its pixels, since a large frame holds more crops
memory_gib: 4.0  # footage that fits is decoded once and kept
val_fraction: 0.1  # the share of the clips that is held out if there is no val/ folder
