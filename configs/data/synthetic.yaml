# Noise in 1,000 classes that stays on the device, to time a model. An epoch has 128,000 images: set trainer.max_steps.
name: synthetic
root: null
batch_size: 64
num_workers: 0
image_size: 224  # null: the model's own
crop_pct: 1.0
min_crop_area: 1.0
flip_probability: 0.0
