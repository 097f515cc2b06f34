# For MedNeXt: a Medical Decathlon or nnU-Net folder, or images/ beside labels/, with NIfTI files.
name: volumes
root: null
batch_size: 8
num_workers: -1
samples_per_epoch: 8000  # patches
val_fraction: 0.1  # the share of the volumes that is held out if there is no validation split
held_out: false  # in evaluation, score only that share, as of a copy of the training data
cache_dir: null  # for the preprocessed volumes; null: volumes/ in the kernel cache

# null: chosen from the data. Lists are along x, y and z, which run to the right, the front and the top.
spacing: null  # millimetres
patch_size: null
intensity: null  # ct, standard or nonzero
mirror_axes: null  # to reverse at random, such as [0] for left and right
batch_voxels: 4194304  # the most in a batch of chosen patches, so a smaller batch has larger ones

foreground_share: 0.33  # of the patches, placed around a labelled voxel
warp_probability: 0.7  # of the next three together
rotation: 15.0  # the most degrees about each axis
zoom: 0.15
elastic: 0.02  # the most deviation of the bends, over the patch's side
intensity_jitter: 0.2  # the strength of gain, offset, gamma and noise

overlap: 0.5  # of the windows in which a whole volume is scored
average_mirrors: true  # also score it reversed along mirror_axes, and average
