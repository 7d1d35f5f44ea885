"""What the heads with several outputs, or with computed kernels, are trained on."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage

from anysize.errors import InputError
from anysize.models.heads.bilateral import PIDNetHead, find_boundaries
from anysize.models.network import build_part
from anysize.models.parts import FeatureSpec
from anysize.models.settings import LossSettings
from anysize.structures import IGNORE
from backbone_kit import noise

SPEC = FeatureSpec((8, 8, 8), (8, 8, 8), 8)


def draw_labels(seed):
    """Return (2, 24, 32) blocks of three classes, and some that are unlabelled."""
    blocks = torch.randint(-1, 3, (2, 3, 4), generator=torch.Generator().manual_seed(seed))
    return blocks.where(blocks >= 0, IGNORE).repeat_interleave(8, 1).repeat_interleave(8, 2).short()


@pytest.mark.parametrize("width", [1, 3, 4])
def test_boundaries_lie_between_labelled_classes_only(width):
    labels = draw_labels(width)
    for plane, found in zip(labels.numpy(), find_boundaries(labels, width).numpy(), strict=True):
        edges = np.zeros(plane.shape, bool)
        for y, x in np.ndindex(plane.shape):
            edges[y, x] = len({*plane[y : y + 2, x : x + 2].ravel()} - {IGNORE}) > 1
        assert edges.any()
        assert np.array_equal(found, ndimage.maximum_filter(edges, width, mode="constant") & (plane != IGNORE))


def test_the_four_losses_of_pidnet():
    torch.manual_seed(0)
    head, labels = PIDNetHead(SPEC, 3, width=8).eval(), draw_labels(0)
    features, labelled = list(noise(3, 2, 8, 3, 4)), labels != IGNORE
    with torch.no_grad():
        head.boundary_classifier.weight.abs_().mul_(20)

    def resize(logits):
        return F.interpolate(logits, labels.shape[1:], mode="bilinear")

    def cross_entropy(logits, where):
        return F.cross_entropy(resize(logits), labels.long().where(where, -100))

    logits, boundary = head(features, None), resize(head.boundary_classifier(head.boundary(features[1])))[:, 0]
    truth, is_near = find_boundaries(labels, 4), labelled & (boundary.sigmoid() > 0.8)
    assert 0 < is_near.sum() < labelled.sum()
    share = truth[labelled].float().mean()
    on_boundaries, elsewhere = F.softplus(-boundary[truth]).sum(), F.softplus(boundary[labelled & ~truth]).sum()
    expected = {
        "cross_entropy": cross_entropy(logits, labelled),
        "detail.cross_entropy": 0.4 * cross_entropy(head.detail_classifier(head.detail(features[0])), labelled),
        "near_boundary.cross_entropy": cross_entropy(logits, is_near),
        "boundary": 20 * ((1 - share) * on_boundaries + share * elsewhere) / labelled.sum(),
    }
    torch.testing.assert_close(head.losses(features, None, labels, LossSettings()), expected)


@pytest.mark.parametrize(
    ("part", "further"),
    [
        ({"kind": "ocr", "width": 8}, ["base"]),
        ({"kind": "danet", "width": 8}, ["position", "channel"]),
        ({"kind": "ddrnet"}, ["detail"]),
        ({"kind": "knet", "base": {"kind": "fcn", "width": 8}, "stages": 2}, ["stage0", "stage1"]),
    ],
)
def test_the_main_loss_is_that_of_the_prediction(part, further):
    head, labels, features = build_part(part, "head", SPEC, 3).eval(), draw_labels(0), list(noise(3, 2, 8, 3, 4))
    losses = head.losses(features, None, labels, LossSettings())
    assert list(losses) == ["cross_entropy", *(f"{name}.cross_entropy" for name in further)]
    logits = F.interpolate(head(features, None), labels.shape[1:], mode="bilinear")
    torch.testing.assert_close(losses["cross_entropy"], F.cross_entropy(logits, labels.long(), ignore_index=IGNORE))


@pytest.mark.parametrize("kind", ["segmenter", "danet"])
def test_a_base_needs_one_fixed_classifier(kind):
    with pytest.raises(InputError, match=f"not '{kind}'"):
        build_part({"kind": "knet", "base": {"kind": kind, "width": 8}}, "head", SPEC, 3)


def test_segmenter_learns_a_rare_class_of_two():
    torch.manual_seed(0)
    head = build_part({"kind": "segmenter", "width": 16, "depth": 0}, "head", SPEC, 2)
    features, optimiser = [noise(2, 8, 12, 12)], torch.optim.Adam(head.parameters(), 1e-2)
    labels = (features[0][:, 0] > 1).long()
    for _ in range(80):
        optimiser.zero_grad()
        head.losses(features, None, labels, LossSettings())["cross_entropy"].backward()
        optimiser.step()
    predicted = head(features, None).argmax(1)
    assert (predicted & labels).sum() > 0.8 * (predicted | labels).sum()
