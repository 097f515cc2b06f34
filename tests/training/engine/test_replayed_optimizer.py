import copy

import pytest
import torch
from accuracy import relative_error
from timm.optim import create_optimizer_v2
from torch import nn
from widekernel.training.engine.replayed_optimizer import ReplayedStep


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["muon", "nmuon"])
def test_follows_the_plain_optimizer_through_rates_a_reload_and_a_frozen_weight(name):
    start = nn.Sequential(nn.Conv2d(8, 16, 3), nn.Conv2d(16, 2, 1)).cuda().to(memory_format=torch.channels_last)
    models = [copy.deepcopy(start) for _ in range(2)]
    plain, replayed = optimizers = [create_optimizer_v2(model, name, 0.01, 0.1) for model in models]
    replayed.step = step = ReplayedStep(replayed)
    graphs = []
    for index in range(9):
        gradients = [torch.randn_like(weight) for weight in start.parameters()]
        for model, optimizer in zip(models, optimizers, strict=True):
            if index == 3:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            for place, (weight, gradient) in enumerate(zip(model.parameters(), gradients, strict=True)):
                weight.grad = None if index >= 6 and place == 0 else gradient.clone()
            for group in optimizer.param_groups:
                group["lr"] = 0.01 * (1 + index % 4)
            assert optimizer.step(lambda: 7) == 7
        graphs.append(step.graph is not None)
    assert graphs == [False, True, True] * 3
    assert replayed.state_dict()["param_groups"] == plain.state_dict()["param_groups"]
    for before, want, got in zip(*(model.parameters() for model in (start, *models)), strict=True):
        assert relative_error(got - before, want - before) < 0.01  # Muon orthogonalises in bf16
