import pytest
import torch
from transformers import Mask2FormerConfig
from transformers.models.mask2former.modeling_mask2former import Mask2FormerLoss

from anysize.models.heads.mask2former.loss import ClassMaskTargets, SetLoss, TermWeights
from anysize.models.heads.mask2former.predictions import QueryOutputs
from anysize.structures import IGNORE

WEIGHTS = TermWeights(classes=2.0, mask=5.0, dice=3.0)
POINTS = 200
LOSS = SetLoss(WEIGHTS, WEIGHTS, no_object_weight=0.1, points=POINTS, oversample=3.0, uncertain_share=0.75)


def random_predictions(images=2, cells=(10, 14)):
    """Three stages, seven queries and four classes."""
    torch.manual_seed(0)
    shapes = (3, images, 7, 5), (3, images, 7, 6), (images, 6, *cells)
    return QueryOutputs(*(torch.randn(shape, requires_grad=True) for shape in shapes))


def blocks(*rows):
    return torch.tensor(rows).repeat_interleave(20, 0).repeat_interleave(28, 1)


def seeded_loss(predictions, labels, class_weights=None):
    torch.manual_seed(1)
    return LOSS(predictions, ClassMaskTargets.from_labels(torch.stack(list(labels)), 4), class_weights)


def peer_loss(predictions, targets, points, class_weights, monkeypatch):
    """transformers' loss, its random numbers replaced by `points`."""
    config = Mask2FormerConfig(num_labels=4, train_num_points=POINTS, dice_weight=WEIGHTS.dice)
    criterion = Mask2FormerLoss(config, {})
    criterion.empty_weight[:4] = torch.tensor(class_weights or 1.0)
    # It draws for each image's matching, then candidates for all masks, then their uniform points.
    spans = {POINTS: slice(POINTS), 3 * POINTS: slice(3 * POINTS), POINTS // 4: slice(3 * POINTS, None)}
    monkeypatch.setattr(torch, "rand", lambda masks, count, *_, **__: points[spans[count]].repeat(masks, 1, 1))
    masks = torch.einsum("snqc,nchw->snqhw", predictions.mask_embeddings, predictions.mask_features)
    truth = [target.masks.float() for target in targets], [target.classes for target in targets]
    stages = [criterion(*stage, *truth) for stage in zip(masks, predictions.class_logits, strict=True)]
    names = {"class": "loss_cross_entropy", "mask": "loss_mask", "dice": "loss_dice"}
    pairs = zip(names.items(), WEIGHTS, strict=True)
    return {ours: weight * sum(stage[theirs] for stage in stages) for (ours, theirs), weight in pairs}


def overlapping_objects(count):
    valid = torch.ones(40, 56, dtype=torch.bool)
    return ClassMaskTargets(torch.randint(4, (count,)), torch.rand(count, 40, 56) < 0.3, valid)


@pytest.mark.parametrize("class_weights", [None, (0.5, 2.0, 1.0, 3.0)])
@pytest.mark.parametrize("objects", [False, True])
def test_loss_and_gradients_agree_with_transformers_on_the_same_points(objects, class_weights, monkeypatch):
    predictions = random_predictions()
    targets = ClassMaskTargets.from_labels(torch.stack([blocks([0, 1], [3, 3]), blocks([2, 2], [2, 0])]), 4)
    if objects:
        targets = [overlapping_objects(5), overlapping_objects(3)]
    points = torch.rand(3 * POINTS + POINTS // 4, 2)
    monkeypatch.setattr(ClassMaskTargets, "draw_points", lambda *_: points)
    ours = LOSS(predictions, targets, class_weights)
    theirs = peer_loss(predictions, targets, points, class_weights, monkeypatch)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(sum(loss.values()), predictions) for loss in (ours, theirs)))


def test_predictions_over_ignored_pixels_change_nothing():
    labels = blocks([0, IGNORE], [3, IGNORE])[None]
    predictions = random_predictions(images=1)
    changed = predictions.mask_features.detach().clone()
    changed[..., 8:] = 100 * torch.randn_like(changed[..., 8:])  # Column 7 is interpolated into labelled pixels.
    outcomes = []
    for each in (predictions, predictions._replace(mask_features=changed.requires_grad_())):
        loss = sum(seeded_loss(each, labels).values())
        outcomes.append((loss, *torch.autograd.grad(loss, each)))
    torch.testing.assert_close(*outcomes, atol=0, rtol=0)
    feature_gradient = outcomes[0][3]
    assert feature_gradient[..., :7].any()
    assert not feature_gradient[..., 8:].any()


def test_an_ignored_neighbour_is_not_a_negative():
    labels = torch.full((9, 11), IGNORE)
    labels[4, 7] = 2
    [target] = ClassMaskTargets.from_labels(labels[None], 4)
    points = target.draw_points(500, target.valid.flatten().nonzero()[:, 0])
    assert ((points * torch.tensor([11, 9]) - torch.tensor([7.5, 4.5])).abs() <= 0.5 + 1e-5).all()
    torch.testing.assert_close(target.sample(points), torch.ones(1, 500))


def test_a_few_labelled_pixels_teach_as_much_as_a_full_crop():
    predictions = random_predictions(images=1)
    predictions = predictions._replace(mask_features=torch.randn(1, 6, 1, 1).expand(1, 6, 10, 14))
    losses = []
    for rows, columns in [(slice(2, 38), slice(2, 54)), (slice(20, 22), slice(30, 31))]:
        labels = torch.full((1, 40, 56), IGNORE)
        labels[:, rows, columns] = 1
        losses.append(seeded_loss(predictions, labels))
    torch.testing.assert_close(*losses, atol=1e-3, rtol=1e-3)


def test_an_unlabelled_image_leaves_the_loss_of_the_others_alone():
    both = random_predictions()
    first = QueryOutputs(both.class_logits[:, :1], both.mask_embeddings[:, :1], both.mask_features[:1])
    labels = blocks([0, 1], [3, 3])
    torch.testing.assert_close(
        seeded_loss(both, [labels, torch.full_like(labels, IGNORE)]), seeded_loss(first, [labels])
    )


def test_a_labelled_image_with_no_objects_teaches_no_object():
    predictions = random_predictions(images=1)
    losses = LOSS(predictions, [overlapping_objects(0)], None)
    expected = -predictions.class_logits.log_softmax(dim=3)[..., -1].mean(dim=(1, 2)).sum()
    torch.testing.assert_close(losses["class"], WEIGHTS.classes * expected)
    assert losses["mask"] == losses["dice"] == 0


def test_an_overflow_in_one_query_spoils_the_loss():
    predictions = random_predictions(images=1)
    embeddings = predictions.mask_embeddings.detach().clone()
    embeddings[1, 0, 3] = 1e38
    losses = seeded_loss(predictions._replace(mask_embeddings=embeddings), blocks([0, 0], [0, 1])[None])
    assert not sum(losses.values()).isfinite()
