# A label list with a path and a label in each row. `root` is the list, or a folder with train.csv and val.csv.
defaults:
  - folder
  - _self_

name: csv
images: null  # the folder that the paths start from; null: the list's own
path_column: null  # its heading, or its number from 1; null: the only one that names files
label_column: null  # likewise; null: the only candidate
label_separator: null  # task=multi_label: what divides the labels in a cell; null: any of , ; |
label_columns: null  # task=multi_label: the headings of a column of 0 and 1 for each class
