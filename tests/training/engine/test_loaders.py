import multiprocessing
import os
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from widekernel.training.config.schema import LoaderConfig
from widekernel.training.engine.loaders import Loaders, UnreadableSample, automatic_workers


class Numbers:
    def __init__(self, count, bad=()):
        self.count, self.bad = count, bad

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index in self.bad:
            raise UnreadableSample(f"{index}.jpg: truncated")
        return {"index": index, "drawn": torch.tensor([random.random(), np.random.rand(), torch.rand(())])}


def loaders(samples, batch_size=4, workers=0, rank=0, ranks=1, preload=False):
    made = Loaders(samples, samples, LoaderConfig("numbers", None, batch_size, workers), preload=preload)
    strategy = SimpleNamespace(root_device=torch.device("cpu"))
    made.trainer = SimpleNamespace(global_rank=rank, world_size=ranks, num_devices=ranks, strategy=strategy)
    return made


def seen(batches, key="index"):
    return [value for batch in batches if batch for value in batch[key].tolist()]


def test_each_epoch_has_its_own_order_and_draws_whatever_the_workers():
    alone, helped = loaders(Numbers(10)), loaders(Numbers(10), workers=2)
    epochs = [list(alone.train_dataloader()) for _ in range(2)]
    assert seen(epochs[0]) != seen(epochs[1]) and sorted(seen(epochs[1])) == list(range(10))
    assert len(np.unique(seen(epochs[0] + epochs[1], "drawn"))) == 60
    torch.testing.assert_close([list(helped.train_dataloader()) for _ in range(2)], epochs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("device", "cores", "allowed", "ranks", "workers"),
    [
        ("cuda", 16, 16, 1, 14),
        ("cuda", 96, 96, 8, 10),
        ("cuda", 96, 12, 8, 10),
        ("cuda", 96, 8, 1, 6),
        ("cuda", 96, 96, 1, 16),
        ("cuda", 2, 2, 4, 2),
        ("cpu", 96, 96, 1, 2),
    ],
)
def test_automatic_workers_take_a_ranks_spare_cores(monkeypatch, device, cores, allowed, ranks, workers):
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(allowed), raising=False)
    assert automatic_workers(torch.device(device), ranks) == workers


def test_no_automatic_worker_starts_without_a_batch_to_read():
    before, data = set(multiprocessing.active_children()), loaders(Numbers(3), workers=-1)
    assert seen(data.val_dataloader()) == [0, 1, 2]
    assert len(set(multiprocessing.active_children()) - before) == 1
    data.teardown("validate")


def test_preloading_keeps_the_order():
    read, preloaded = loaders(Numbers(10)), loaders(Numbers(10), preload=True)
    for _ in range(2):
        assert seen(preloaded.train_dataloader()) == seen(read.train_dataloader())


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("count", [1, 2, 11, 12, 13, 19])
def test_ranks_share_the_samples_and_keep_step(count, ranks):
    shards = [loaders(Numbers(count), rank=rank, ranks=ranks) for rank in range(ranks)]
    assert sorted(index for shard in shards for index in seen(shard.val_dataloader())) == list(range(count))
    epochs = [list(shard.train_dataloader()) for shard in shards]
    assert {len(epoch) for epoch in epochs} == {shards[0].batches_per_epoch}
    assert all(len(batch["index"]) >= 2 for epoch in epochs for batch in epoch)
    drawn = [index for epoch in epochs for index in seen(epoch)]
    assert len(set(drawn)) == min(count, len(drawn)) > count - 2 * ranks


def test_an_unreadable_sample_is_named_once_and_replaced_only_in_training(caplog):
    data = loaders(Numbers(8, bad={2, 4, 5, 6, 7}))
    drawn = seen(data.train_dataloader())
    assert len(drawn) == 8 and set(drawn) == {0, 1, 3}
    assert seen(data.val_dataloader()) == [0, 1, 3]
    assert len(data.unreadable) == 5 and caplog.text.count("2.jpg") == 1


def test_nothing_readable_is_an_error_with_no_workers_traceback():
    before = set(multiprocessing.active_children())
    data = loaders(Numbers(3, bad=range(3)), workers=1)
    with pytest.raises(ValueError, match=r"^none of the 3 training samples can be read; the first: \d.jpg: truncated$"):
        list(data.train_dataloader())
    data.teardown("fit")
    assert set(multiprocessing.active_children()) <= before
