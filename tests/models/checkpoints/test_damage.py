"""A damaged weight file is refused, or else gives exactly what was saved."""

import json
import random
from contextlib import suppress

import pytest
import safetensors.torch
import torch
from classifier_files import PREPROCESSING
from widekernel.errors import InputError
from widekernel.models import Description, read_checkpoint
from widekernel.models.checkpoints.checkpoint import write_safetensors

DESCRIPTION = Description("classification", "replknet_nano", {}, ["cat", "dog"], PREPROCESSING, {})
WEIGHTS = {
    "large": torch.arange(1.0, 1001),
    "half": torch.full((30, 7), 3, dtype=torch.bfloat16),
    "count": torch.tensor(5),
    "empty": torch.zeros(0, 3),
}


def save(path):
    if path.suffix == ".safetensors":
        write_safetensors(path, WEIGHTS, DESCRIPTION)
    else:
        torch.save({"state_dict": WEIGHTS, "widekernel": DESCRIPTION.to_dict()}, path)
    return path.read_bytes()


def assert_whole(path):
    checkpoint = read_checkpoint(path)
    torch.testing.assert_close(checkpoint.state_dict, WEIGHTS, rtol=0, atol=0)
    assert checkpoint.description == DESCRIPTION


@pytest.mark.parametrize("name", ["a.ckpt", "a.safetensors"])
def test_a_zeroed_block_anywhere_is_never_loaded(tmp_path, name):
    content, draw = save(path := tmp_path / name), random.Random(0)
    assert_whole(path)
    for _ in range(150):
        size = draw.choice([1, 16, 512])
        start = draw.randrange(len(content) - size)
        path.write_bytes(content[:start] + bytes(size) + content[start + size :])
        with suppress(InputError):
            assert_whole(path)


@pytest.mark.parametrize("name", ["a.ckpt", "a.safetensors"])
@pytest.mark.parametrize(("old", "new"), [(b"cat", b"bat"), (WEIGHTS["large"][:8].numpy().tobytes(), bytes(32))])
def test_damage_is_named(tmp_path, name, old, new):
    (tmp_path / name).write_bytes(save(tmp_path / name).replace(old, new))
    with pytest.raises(InputError, match=f"{name} is damaged: .*checksum"):
        read_checkpoint(tmp_path / name)


def test_files_without_checksums_open(tmp_path):
    metadata = {"format": "pt", "widekernel": json.dumps(DESCRIPTION.to_dict())}  # as release 0.1.0 exports
    safetensors.torch.save_file(WEIGHTS, tmp_path / "a.safetensors", metadata)
    assert_whole(tmp_path / "a.safetensors")
    torch.serialization.set_crc32_options(False)
    try:
        save(tmp_path / "a.ckpt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_whole(tmp_path / "a.ckpt")
