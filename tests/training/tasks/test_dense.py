import pytest
import torch
import torch.nn.functional as F
from monai.losses import DiceLoss
from torchmetrics.functional.classification import multiclass_stat_scores
from widekernel.training.tasks.dense import IGNORED, DenseObjective, dice_loss, overlap_counts

SIDES = [(6, 8), (4, 6, 8)]


def sample(sides, lowest=IGNORED):
    torch.manual_seed(0)
    return torch.randn(2, 4, *sides, requires_grad=True), torch.randint(lowest, 4, (2, *sides))


@pytest.mark.parametrize("sides", SIDES)
def test_the_loss_is_cross_entropy_over_the_labelled_pixels_of_every_output(sides):
    logits, labels = sample(sides)
    odd = (..., *[slice(1, None, 2)] * len(sides))
    loss, accuracy = DenseObjective(lambda x: (x, 2 * x, x[odd]), auxiliary_weight=0.5)(logits, labels.short())
    pairs = [(1, logits, labels), (0.5, 2 * logits, labels), (0.25, logits[odd], labels[odd])]
    torch.testing.assert_close(loss, sum(w * F.cross_entropy(x, y, ignore_index=IGNORED) for w, x, y in pairs))
    torch.testing.assert_close(accuracy, (logits.argmax(1) == labels)[labels != IGNORED].float().mean())


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("sides", SIDES)
def test_the_dice_loss_is_monais(sides, first):
    logits, labels = sample(sides, lowest=0)
    monai = DiceLoss(include_background=not first, to_onehot_y=True, softmax=True, batch=True)
    torch.testing.assert_close(dice_loss(logits, labels, first), monai(logits, labels[:, None]))


def test_ignored_pixels_and_absent_classes_leave_the_dice_loss_alone():
    labels = torch.tensor([[[0, 1, IGNORED]]])
    assert dice_loss(100.0 * F.one_hot(torch.tensor([[[0, 1, 1]]]), 3).movedim(-1, 1), labels) == 0


def test_a_batch_with_no_label_has_no_loss():
    logits, labels = sample((6, 8))
    loss, accuracy = DenseObjective(lambda x: x, 1.0, label_smoothing=0.1)(logits, labels.fill_(IGNORED))
    loss.backward()
    assert loss == accuracy == logits.grad.abs().max() == 0


def test_the_step_reads_no_value_from_the_device():
    logits, labels = (each.to("meta") for each in sample((6, 8)))
    assert DenseObjective(lambda x: (x, x), 1.0)(logits, labels)[0].is_meta


def test_the_counts_are_torchmetrics():
    logits, labels = sample((6, 8))
    predicted = logits.argmax(1)
    right, wrong, _, _, labelled = multiclass_stat_scores(predicted, labels, 5, None, ignore_index=IGNORED).T
    assert torch.equal(
        overlap_counts(predicted.byte(), labels.short(), 5), torch.stack([right, right + wrong, labelled])
    )
