# For scoring interpolators: Middlebury's other-data/ and other-gt-interp/.
defaults:
  - videos
  - _self_

name: middlebury
