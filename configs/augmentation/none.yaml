# For classifiers: applied to whole batches on the device, after the per-image augmentation of `data`.
mixup: 0.0  # the alpha of Mixup's beta distribution; 0 for none
cutmix: 0.0  # likewise. With both, each batch gets one of the two
shift: 0  # move each image by up to this many pixels, each way
flip_probability: 0.0
vertical_flip_probability: 0.0
erase_probability: 0.0  # of replacing one rectangle of an image with noise
preload: false  # keep all training images on the device. They then get no per-image augmentation
