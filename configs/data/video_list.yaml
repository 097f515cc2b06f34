# A label list of videos or folders of frames. `root` is the list, or a folder with train.csv and val.csv.
defaults:
  - video_folder
  - _self_

name: video_list
videos: null  # the folder that the paths start from; null: the list's own
path_column: null  # in a spreadsheet, its heading or its number from 1; null: the only one that names videos
label_column: null  # likewise; null: the only candidate
