# WebDataset shards: uncompressed .tar files with a .cls or .json file beside each picture.
defaults:
  - folder
  - _self_

name: webdataset
