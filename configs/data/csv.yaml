# A label list with a path and a label in each row. `root` is the list, or a folder with train.csv and val.csv.
defaults:
  - folder
  - _self_

name: csv
images: null  # the folder that the paths start from; null: the list's own
path_column: null  # its heading, or its number from 1; null: the only one that names files
label_column: null  # likewise; null: the only candidate
