"""`accelerate(model, graph=True)` gives the eager model's results, whatever the loop does."""

import copy
import gc
import random
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch
from accuracy import relative_error
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint
from two_ranks import run_two_ranks
from widekernel import models, ops
from widekernel.ops.runtime import capture
from widekernel.ops.runtime.graphs import replay_count, replayer_of

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True, params=["one backward graph", "stages"])
def as_if_on_ranks(request, monkeypatch):
    if request.param == "stages":
        monkeypatch.setattr(
            capture, "distributed", SimpleNamespace(is_available=lambda: True, is_initialized=lambda: True)
        )


class Net(nn.Module):
    """`extra(self, features)` stands for whatever else a model may do."""

    def __init__(self, extra=None):
        super().__init__()
        layers = nn.Conv2d(8, 8, 9, padding=4, groups=8, bias=False), nn.BatchNorm2d(8), nn.GELU(), nn.Dropout(0.3)
        self.body, self.head, self.auxiliary = nn.Sequential(*layers), nn.Linear(8, 3), nn.Linear(8, 3)
        self.unused, self.extra, self.reentrant = nn.Parameter(torch.ones(1)), extra, None

    def forward(self, x, *, gain=1.0, both=False):
        x = self.body(x) if self.reentrant is None else checkpoint(self.body, x, use_reentrant=self.reentrant)
        features = gain * x.mean((2, 3))
        features = self.extra(self, features) if self.extra else features
        logits = self.head(features)
        return {"logits": logits, "more": [self.auxiliary(features), logits.argmax(1), None]} if both else logits


def batch(size=4, side=12):
    return torch.randn(size, 8, side, side, device="cuda")


def run(loop, model, steps):
    """`loop(model, step)` does one step's forward and backward. All that it returns, and the final state."""
    torch.manual_seed(1)
    random.seed(1)
    optimizer, kept = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.1), []
    for step in range(steps):
        kept.append(loop(model, step))
        optimizer.step()
        optimizer.zero_grad(set_to_none=step % 2 == 0)
    return kept, model.state_dict()


def compare(loop, build=Net, steps=10, warning=None):
    """Gives the number of replays."""
    torch.manual_seed(0)
    eager = ops.accelerate(build().cuda())
    graphed = ops.accelerate(copy.deepcopy(eager), graph=True)
    with ops.use_backend("custom"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.testing.assert_close(run(loop, graphed, steps), run(loop, eager, steps), rtol=1e-4, atol=1e-5)
    messages = [str(each.message) for each in caught if "CUDA graph" in str(each.message)]
    assert [warning and warning in message for message in messages] == [True] * bool(warning), messages
    return replay_count(graphed)


def plain(model, step):
    output = model(batch())
    output.square().mean().backward()
    return output


def test_a_plain_loop_is_replayed_from_its_third_step_and_keeps_its_outputs():
    assert compare(plain) == 8


def test_accumulation_and_clipping():
    def loop(model, step):
        outputs = [plain(model, step) for _ in range(4)]
        return outputs, nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    assert compare(loop, steps=5) == 18


def test_fp16_with_a_scaler_and_an_average_copy():
    def trained(graph):
        torch.manual_seed(0)
        model = ops.accelerate(Net().cuda(), graph=graph)
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(init_scale=2.0**22)
        average = torch.optim.swa_utils.AveragedModel(model)
        for _ in range(20):
            with torch.autocast("cuda", torch.float16), ops.use_backend("custom"):
                loss = model(batch()).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            average.update_parameters(model)
        assert replay_count(model) == 18 * graph and scaler.get_scale() < 2**22
        return average.state_dict(), scaler.get_scale()

    torch.testing.assert_close(trained(True), trained(False))


def test_two_views_before_one_backward():
    def loop(model, step):
        first, second = model(batch()), model(batch())
        (first * second).sum().backward()
        return first, second

    assert compare(loop) == 9


def test_validation_and_a_short_last_batch():
    def loop(model, step):
        outputs = [plain(model.train(), step) for _ in range(9)]
        model(batch(3)).sum().backward()
        with torch.inference_mode() if step else torch.no_grad():
            return outputs, [model.eval()(batch(6)) for _ in range(4)]

    assert compare(loop, steps=3) == 27 - 2 + 12 - 2


def test_capturing_stops_if_it_never_pays_and_memory_stays_bounded():
    model = ops.accelerate(Net().cuda(), graph=True)
    for step in range(90):
        model(batch(side=12 + step // 3 % 4, size=2 + step // 12)).sum().backward()
    assert replayer_of(model).captures == 6
    gone, before = weakref.ref(replayer_of(model)), torch.cuda.memory_allocated()
    del model
    gc.collect()
    assert gone() is None and torch.cuda.memory_allocated() < before


@pytest.mark.parametrize("with_auxiliary", [True, False, None], ids=["all outputs", "one output", "either"])
def test_keywords_nested_outputs_and_an_input_that_needs_a_gradient(with_auxiliary):
    def loop(model, step):
        x = batch().requires_grad_()
        output = model(x, gain=2.0, both=True)
        uses_both = step % 5 == 0 if with_auxiliary is None else with_auxiliary
        (output["logits"].square().mean() + (output["more"][0].square().mean() if uses_both else 0)).backward()
        assert model.unused.grad is None and (uses_both or step % 2 == 0 or model.auxiliary.bias.grad is None)
        return output, x.grad

    assert compare(loop) >= 7


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_dropout_again(reentrant):
    other = ops.accelerate(nn.Dropout(), graph=True)

    def loop(model, step):
        model.reentrant = reentrant
        output = model(batch().requires_grad_())
        other(batch())  # moves the generator's state on the GPU between the two graphs
        output.square().mean().backward()
        return output

    assert compare(loop) == 8


@pytest.mark.parametrize("create_graph", [False, True], ids=["twice", "penalty"])
def test_a_second_backward(create_graph):
    def loop(model, step):
        x = batch().requires_grad_()
        output = model(x)
        if step >= 4:
            (gradient,) = torch.autograd.grad(output.sum(), x, retain_graph=True, create_graph=create_graph)
            output = output + gradient.square().sum()
        output.square().mean().backward()
        return output

    def build():
        model = Net()
        nn.utils.parametrizations.spectral_norm(model.head)
        return model

    assert compare(loop, build, warning="backward twice") == 3


CHANGES = {
    "loaded weights": lambda model: model.load_state_dict(
        {key: -value.abs() if "head" in key else value for key, value in model.state_dict().items()}
    ),
    "a frozen layer": lambda model: model.body[0].requires_grad_(False),
    "a new head": lambda model: setattr(model, "head", nn.Linear(8, 5).cuda()),
    "a layer set to eval": lambda model: model.body[1].eval(),
    "another layout": lambda model: model.to(memory_format=torch.channels_last),
    "another rate": lambda model: setattr(model.body[3], "p", 0.6),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_midway_takes_effect_and_replays_go_on(change):
    def loop(model, step):
        if step == 5:
            CHANGES[change](model)
        return plain(model, step)

    assert compare(loop) >= 6


def test_a_hook_runs_at_every_call_while_it_is_there():
    def loop(model, step):
        seen = []
        with model.head.register_forward_hook(lambda *call: seen.append(call[2] + 1) or seen[-1]) as hook:
            if not 4 <= step < 8:
                hook.remove()
            return plain(model, step), seen

    assert compare(loop, warning="hooks of head") == 4


def run_out_of_memory(model, x):
    return x + torch.empty(2**40 if torch.cuda.is_current_stream_capturing() else 0, device="cuda").numel()


OUTSIDE = []


@pytest.mark.parametrize(
    ("extra", "warning"),
    [
        (lambda model, x: x / x.abs().max().item(), "waits for the GPU"),
        (lambda model, x: x + x[x > 0].mean(), "waits for the GPU"),
        (lambda model, x: torch.cuda.synchronize() or x, "without a CUDA graph"),
        (lambda model, x: x * random.random(), "random numbers on the CPU"),
        (lambda model, x: setattr(model, "features", x) or x, "stores a tensor"),
        (lambda model, x: x * OUTSIDE[0], "neither its parameter nor an input"),
        (run_out_of_memory, "does not fit in memory"),
    ],
    ids=["item", "mask", "synchronize", "random", "attribute", "outside tensor", "memory"],
)
def test_what_cannot_be_captured_runs_eagerly_after_one_warning(extra, warning):
    OUTSIDE[:] = [torch.ones(1, device="cuda", requires_grad=True)]
    assert compare(plain, lambda: Net(extra), warning=warning) == 0
    assert compare(plain) == 8


@torch.no_grad()
def test_a_graph_outlives_another_of_its_stream():
    # A long sum into few outputs makes cuBLAS use its workspace.
    left, right = (torch.randn(2**16, 64, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    kept = capture.CapturedCall(lambda x: x.T @ right, left.clone())
    capture.CapturedCall(lambda x: x.T @ x, left.clone(), beside=kept)
    gc.collect()
    torch.cuda.empty_cache()
    bystanders = [torch.ones(2**23, device="cuda") for _ in range(8)]
    assert relative_error(kept(left), left.double().T @ right.double()) < 0.01
    assert all(each.eq(1).all() for each in bystanders)


def test_a_compiled_model_is_replayed_too():
    def build():
        model = Net()
        model.body[3].p = 0.0
        return model

    def loop(model, step):
        if step == 0:
            model.compile(backend="aot_eager")
        return plain(model, step)

    assert compare(loop, build) == 8


def ddp_rank(rank, name):
    """Two ranks on one GPU, against one process that takes their batches in turn."""
    torch.manual_seed(0)
    single = models.create_model(name, num_classes=5).cuda()
    ours = nn.parallel.DistributedDataParallel(ops.accelerate(copy.deepcopy(single), graph=True))
    for _ in range(6):
        batches = torch.randn(2, 8, 3, 64, 64, device="cuda")
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False), ops.use_backend("custom"):
            losses = [ours(batches[rank]).square().mean(), *(single(each).square().mean() / 2 for each in batches)]
        for loss in losses:
            loss.backward()
        got, want = (torch.cat([each.grad.flatten() for each in model.parameters()]) for model in (ours, single))
        assert relative_error(got, want) < 1e-5
        with torch.no_grad():
            for own, other in zip(ours.parameters(), single.parameters(), strict=True):
                own.copy_(other.sub_(0.01 * other.grad))
                own.grad = other.grad = None
    assert replay_count(ours) == 4 and distributed.get_world_size() == 2


@pytest.mark.parametrize("as_if_on_ranks", ["stages"], indirect=True)
def test_on_ranks_the_first_gradients_arrive_before_the_last_stage_runs(monkeypatch):
    model, events, backward = ops.accelerate(Net().cuda(), graph=True), [], capture.CapturedCall.backward
    monkeypatch.setattr(capture.CapturedCall, "backward", lambda *call: events.append(call[1]) or backward(*call))
    model.head.bias.register_post_accumulate_grad_hook(lambda _: events.append("head"))
    model.body[0].weight.register_post_accumulate_grad_hook(lambda _: events.append("body"))
    for step in range(3):
        events.clear()
        plain(model, step)
    assert events == [0, "head", 1, 2, "body"]


@pytest.mark.parametrize("as_if_on_ranks", ["stages"], indirect=True)
def test_two_ranks_under_ddp_have_the_gradients_of_one(tmp_path):
    run_two_ranks(ddp_rank, "replknet_nano", tmp_path)
