"""Small weight files and images for the tests of predict, export and erf."""

import timm
import torch
from PIL import Image
from reference.weights import synthetic_input, synthetic_state_dict
from widekernel import models

PREPROCESSING = {
    "input_size": [3, 40, 40],
    "mean": [0.4, 0.5, 0.6],
    "std": [0.2, 0.3, 0.4],
    "interpolation": "bilinear",
    "crop_pct": 0.8,
    "crop_mode": "center",
}
TWO_STAGES = {"widths": [8, 16], "depths": [1, 1], "kernel_sizes": [13, 7]}


def randomise(model):
    """Gives a model weights and statistics under which every layer, and a wrong eps, shows in the output."""
    shapes = {key: value.shape for key, value in model.state_dict().items()}
    model.load_state_dict(synthetic_state_dict({"state_dict": shapes}, seed=1))
    return model.eval()


def save_run_checkpoint(path, name="replknet_nano", class_names=("cat", "dog", "émeu"), **arguments):
    arguments = {"num_classes": len(class_names), **arguments}
    model = randomise(models.create_model(name, **arguments))
    data = {"name": "folder", "root": None, "batch_size": 4}
    description = models.Description("classification", name, arguments, list(class_names), PREPROCESSING, data)
    torch.save({"state_dict": model.state_dict(), "widekernel": description.to_dict()}, path)
    return model


def save_timm_weights(path, name, **arguments):
    model = randomise(timm.create_model(name, **arguments))
    torch.save(model.state_dict(), path)
    return model


def save_image(path, seed, size=(70, 50)):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = synthetic_input((1, 3, *size), seed, unit_range=True)[0].permute(1, 2, 0)
    Image.fromarray((pixels * 255).byte().numpy()).save(path)
    return path
