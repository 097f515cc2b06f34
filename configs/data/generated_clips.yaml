# Shapes that move left, right, or there and back: 2,048 training and 400 validation clips, made on the fly.
defaults:
  - video_folder
  - _self_

name: generated_clips
batch_size: 16
num_workers: 0
frames: 8
image_size: 32
clips: 1  # each video is one clip long
