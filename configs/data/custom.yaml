# Your own map-style Datasets. Add their arguments beside each _target_, as in +data.train.split=train.
defaults:
  - folder
  - _self_

name: custom
train:
  _target_: null
val:
  _target_: null
class_names: null  # null: the Dataset's `classes`, or else numbers
