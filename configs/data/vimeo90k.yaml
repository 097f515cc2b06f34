# For interpolators: Vimeo-90K's triplets, with sequences/, tri_trainlist.txt and tri_testlist.txt.
defaults:
  - videos
  - _self_

name: vimeo90k
