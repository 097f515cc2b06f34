# Kinetics' label lists, with the usual flips and the published evaluation.
defaults:
  - video_list
  - _self_

name: kinetics
num_workers: -1  # -1: for a GPU, the cores that its rank can spare; for the CPU, 2
flip_probability: 0.5
clips: 10
crops: 3
