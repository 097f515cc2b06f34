# For interpolators: layers of texture that move over one another, made on the device.
name: generated_motion
root: null
batch_size: 8
num_workers: 0
image_size: 64  # the side of a training sample
samples_per_epoch: 1600  # null: each triplet of the footage once
extra_generated: 0  # generated samples that join each batch
hard_cases: 0.0  # the fraction of samples with still text and logos; sets the other hard cases too
pictures: null  # a folder of images to cut the layers from; null: drawn textures
frame_gaps: [1]  # data=videos trains on frames this far to either side of the middle one
