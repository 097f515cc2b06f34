import pytest
import torch
from training_runs import logged, saved
from widekernel.training.engine.optimization import create_schedule
from widekernel.training.train import configure_training, train


@pytest.mark.parametrize(
    ("schedule", "arguments", "rates"),
    [
        ("cosine", "{}", {20: 1, 60: 0.5}),
        ("cosine", "{min_lr:0.2}", {60: 0.6}),
        ("cosine", "{num_epochs:4,cycle_limit:2,cycle_decay:0.5}", {40: 0.5, 60: 0.5, 80: 0.25}),
        ("poly", "{}", {40: 0.75, 80: 0.25}),
        ("step", "{}", {32: 1, 33: 0.1, 66: 0.01}),
        ("step", "{decay_epochs:4,decay_rate:0.5}", {39: 1, 40: 0.5, 80: 0.25}),
        ("multistep", "{}", {48: 1, 50: 0.1, 75: 0.01}),
        ("multistep", "{decay_milestones:[3,9]}", {28: 1, 30: 0.1, 90: 0.01}),
        ("wsd", "{decay_fn:linear}", {84: 1, 92: 0.5}),
        ("constant", "{}", {20: 1, 99: 1}),
    ],
)
def test_a_schedule_spans_the_run_after_the_same_warm_up(schedule, arguments, rates):
    """Ten epochs of ten steps."""
    settings = {"optimizer.schedule": schedule, "+optimizer.schedule_arguments": arguments, "optimizer.lr": "1"}
    recipe = configure_training(settings | {"optimizer.warmup_fraction": "0.2"}).optimizer
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1)
    made = create_schedule(optimizer, recipe, 100, 10)
    for step, rate in ({0: 1 / 21, 10: 11 / 21} | rates).items():
        made.step_update(step)
        assert optimizer.param_groups[0]["lr"] == pytest.approx(rate), step


def test_arguments_reach_the_optimizer_and_may_not_change_on_resuming(quick, refusal):
    settings = [*quick, "optimizer.betas=[0.8,0.9]", "optimizer.schedule=constant", "resume=true", "output_dir=run"]
    train([*settings, "+optimizer.eps=1e-3"])
    groups = saved("run")["optimizer_states"][0]["param_groups"]
    assert {(*group["betas"], group["eps"]) for group in groups} == {(0.8, 0.9, 1e-3)}
    assert logged("run", "train/lr") == [0.004] * 3
    assert "optimizer.eps=0.001" in refusal("train", *settings)
    train([*quick, "optimizer.name=sgd", "optimizer.momentum=0.5", "output_dir=sgd"])
    assert saved("sgd")["optimizer_states"][0]["param_groups"][0]["momentum"] == 0.5


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("optimizer.momentum=0.5", "adamw has no momentum"),
        ("optimizer.name=sgd optimizer.betas=[0.9,0.9]", "sgd has no betas"),
        ("optimizer.betas=[0.9]", "refuses"),
        ("+optimizer.amsgard=true", "did you mean optimizer.amsgrad"),
        ("optimizer.schedule=plateau", "one of cosine"),
        ("+optimizer.schedule_arguments.decay_rate=0.5", "cosine has no argument decay_rate"),
        ("optimizer.schedule=step +optimizer.schedule_arguments.decay_epochs=few", "optimizer.schedule=step"),
    ],
)
def test_an_argument_that_would_be_ignored_is_refused(quick, refusal, arguments, named):
    assert named in refusal("train", *quick, *arguments.split())
