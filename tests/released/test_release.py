"""Programs and files of release 0.1.0, which is commit 1b59ca0, keep working. `record.py` made `0.1.0/`."""

import copy
import json
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import torch
from released import record
from training_runs import saved
from widekernel import models
from widekernel.cli.main import main

RELEASE = Path(__file__).with_name("0.1.0")
INTERFACE = json.loads((RELEASE / "interface.json").read_bytes())
OUTPUTS = torch.load(RELEASE / "models" / "outputs.pt")


def accepts_the_same_calls(released, present):
    """New parameters need a default, and come after the released positional ones."""

    def positional(parameters):
        return parameters[: next((i for i, each in enumerate(parameters) if each.startswith("*")), len(parameters))]

    added = [each for each in present if each not in released]
    return (
        set(released) - {"*"} <= set(present)
        and positional(present)[: len(positional(released))] == positional(released)
        and all("=" in each or each.startswith("*") for each in added)
    )


@pytest.mark.parametrize(
    ("present", "accepted"),
    [
        (["a", "b=1", "c=2", "*", "d=3"], True),
        (["a", "c=2", "b=1"], False),
        (["a", "b=2"], False),
        (["a", "*", "b=1"], False),
        (["a", "b=1", "*", "c"], False),
    ],
)
def test_a_changed_signature_is_noticed(present, accepted):
    assert accepts_the_same_calls(["a", "b=1"], present) == accepted


def test_names_keep_their_places_and_signatures():
    changed = {}
    for path, released in INTERFACE["signatures"].items():
        present = record.parameters(record.resolve(path))
        if released is not None and not accepts_the_same_calls(released, present):
            changed[path] = released, present
    assert changed == {}


def test_every_module_imports_and_is_an_attribute_of_its_package():
    for name in INTERFACE["modules"]:
        package, _, last = name.rpartition(".")
        module = import_module(name)
        attribute = getattr(import_module(package), last)
        assert attribute is module or attribute.__name__ == last  # as the function `ops.accelerate` hides its module


def test_model_names_remain():
    assert set(INTERFACE["models"]) <= set(record.model_names())


def test_config_groups_and_keys_remain():
    present = record.config_keys()
    assert {file: lost for file, keys in INTERFACE["configs"].items() if (lost := set(keys) - set(present[file]))} == {}


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_flags_remain(command):
    assert set(INTERFACE["flags"][command]) <= set(record.flags(command))


def test_operator_schemas_remain():
    assert set(INTERFACE["schemas"]) <= set(record.schemas())


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_whole_model_loads_infers_and_trains(name, device):
    model = torch.load(RELEASE / "models" / f"{name}.pt", weights_only=False).to(device)
    example = record.example(name).to(device)
    with torch.no_grad(), models.devices.true_float32():
        torch.testing.assert_close(model(example).cpu(), OUTPUTS[name], rtol=1e-4, atol=1e-5)
        merged = models.merge_for_inference(model, example)
        torch.testing.assert_close(merged(example).cpu(), OUTPUTS[name], rtol=1e-4, atol=1e-5)
    model = copy.deepcopy(model).train()
    model(example).square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_a_run_folder_scores_and_resumes(tmp_path, monkeypatch):
    shutil.copytree(RELEASE / "run", tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    released = json.loads(Path("run/metrics.json").read_bytes())
    assert main(["eval", "checkpoint=run/checkpoints/best.ckpt", "trainer.accelerator=cpu", "output_dir=scored"]) == 0
    assert json.loads(Path("scored/metrics.json").read_bytes())["top1"] == pytest.approx(released["top1"])

    assert main(["train", *record.RUN, "trainer.max_steps=32", "resume=true"]) == 0
    resumed = saved("run")
    assert resumed["global_step"] == 32
    assert {int(state["step"]) for state in resumed["optimizer_states"][0]["state"].values()} == {32}
    assert "KeepBestAndLast" in resumed["callbacks"]
