import pytest
import torch
from classifier_files import randomise
from reference.weights import synthetic_input
from widekernel import models


@pytest.fixture
def randomised():
    return randomise


@pytest.fixture
def nano(randomised):
    torch.manual_seed(0)
    return randomised(models.create_model("replknet_nano"))


@pytest.fixture
def images():
    return synthetic_input((2, 3, 64, 64), seed=2)
