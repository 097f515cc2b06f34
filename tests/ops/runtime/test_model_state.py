"""What makes a captured graph stale, and what does not. Nothing here needs a GPU."""

import copy

import pytest
import torch
from torch import nn
from widekernel.ops.runtime.model_state import ModelState


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(0.5))


CHANGES = {
    "a replaced parameter": lambda model: setattr(model[0], "bias", nn.Parameter(model[0].bias.detach())),
    "a frozen parameter": lambda model: model[0].weight.requires_grad_(False),
    "another dtype": lambda model: model.double(),
    "new data": lambda model: setattr(model[0].weight, "data", torch.zeros(2, 2)),
    "a replaced layer": lambda model: model.__setitem__(0, nn.Linear(2, 2)),
    "a further layer": lambda model: model.append(nn.ReLU()),
    "a layer set to eval": lambda model: model[1].eval(),
    "a hook": lambda model: model[2].register_forward_hook(print),
    "another rate": lambda model: setattr(model[2], "p", 0.1),
    "assigned weights": lambda model: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(model, change):
    state = ModelState(model)
    CHANGES[change](model)
    assert not state.is_current()


def test_new_values_in_the_same_memory_are_no_change(model):
    state = ModelState(model)
    model(torch.randn(3, 2)).sum().backward()
    torch.optim.SGD(model.parameters()).step()
    model.eval().train().load_state_dict(copy.deepcopy(model.state_dict()))
    model[2].register_forward_hook(print).remove()
    model[2].p = float("0.5")
    assert state.is_current()


def test_a_state_is_reinstated_for_a_while(model):
    state, weight, other = ModelState(model), model[0].weight, nn.Parameter(torch.zeros(2, 2))
    model.eval()
    with state.reinstated({id(weight): other}):
        assert model[1].training and model[0].weight is other
        held = state.held_tensors()
        model[0].last = [torch.ones(1)]
        assert len(state.held_tensors() - held) == 1
    assert not model[1].training and model[0].weight is weight and not hasattr(model[0], "last")
