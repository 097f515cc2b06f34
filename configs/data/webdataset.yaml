# WebDataset shards: uncompressed .tar files with a .cls or .json file beside each image.
defaults:
  - folder
  - _self_

name: webdataset
