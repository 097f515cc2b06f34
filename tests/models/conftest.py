import pytest
import torch
from reference.weights import synthetic_input, synthetic_state_dict
from widekernel import models


@pytest.fixture
def randomised():
    """Gives a model weights and statistics under which every layer, and a wrong eps, shows in the output."""

    def randomise(model):
        shapes = {key: value.shape for key, value in model.state_dict().items()}
        model.load_state_dict(synthetic_state_dict({"state_dict": shapes}, seed=1))
        return model.eval()

    return randomise


@pytest.fixture
def nano(randomised):
    torch.manual_seed(0)
    return randomised(models.create_model("replknet_nano"))


@pytest.fixture
def images():
    return synthetic_input((2, 3, 64, 64), seed=2)
