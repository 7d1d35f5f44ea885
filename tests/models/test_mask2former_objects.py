import numpy as np
import pytest
import torch
import torch.nn.functional as F

from anysize.errors import InputError
from anysize.models.heads.mask2former.head import Mask2FormerHead
from anysize.models.heads.mask2former.loss import ClassMaskTargets, ObjectMaskTargets
from anysize.models.heads.mask2former.predictions import decode_objects
from anysize.models.parts import FeatureSpec
from anysize.models.settings import LossSettings
from anysize.models.targets import InstanceTargets
from objects import box, from_masks, full_masks, scene


@pytest.mark.parametrize("size", [(40, 56), (37, 53), (3, 2)])
def test_box_local_masks_equal_masks_enlarged_whole(size):
    torch.manual_seed(0)
    logits = 30 * (torch.randn(12, 10, 14) - 2).clamp(min=-0.1)
    logits[0] = -1
    probabilities = torch.rand(12, 3)
    probabilities[0, 0] = 1
    best, pairs = probabilities.flatten().topk(12)
    whole = F.interpolate(logits[None], size, mode="bilinear")[0, pairs // 3]
    kept = (whole > 0).flatten(1).any(1)
    scores = best * (whole.sigmoid() * (whole > 0)).sum((1, 2)) / (whole > 0).sum((1, 2))
    found = decode_objects(probabilities, logits, size)
    assert np.array_equal(full_masks(found, size), whole[kept] > 0)
    assert found.classes.tolist() == (pairs % 3)[kept].tolist()
    np.testing.assert_allclose(found.scores, scores[kept], atol=1e-5)


def test_nothing_likely_is_no_objects_and_an_overflow_is_an_error():
    assert len(decode_objects(torch.zeros(4, 2), torch.ones(4, 3, 3), (12, 12))) == 0
    with pytest.raises(InputError, match="fp32"):
        decode_objects(torch.full((4, 2), torch.nan), torch.ones(4, 3, 3), (12, 12))


def test_objects_are_sampled_as_whole_masks_are():
    size = (40, 56)
    valid = box(size, 0, 0, 33, 50)
    objects = scene(size, 1).restrict_to(valid)
    local = ObjectMaskTargets(InstanceTargets.of(objects, valid))
    whole = ClassMaskTargets(local.classes, torch.from_numpy(full_masks(objects, size)), local.valid)
    points = local.draw_points(2000, local.valid.flatten().nonzero()[:, 0])
    torch.testing.assert_close(local.sample(points), whole.sample(points), atol=1e-4, rtol=0)


def test_the_head_learns_two_touching_objects_of_one_class():
    torch.manual_seed(0)
    size, spec = (32, 32), FeatureSpec((8,) * 4, (4, 8, 16, 32), 32)
    sizes = {"width": 16, "groups": 4, "encoder_heads": 2, "decoder_heads": 2, "encoder_ffn": 16, "decoder_ffn": 16}
    head = Mask2FormerHead(spec, 2, queries=4, encoder_layers=1, decoder_layers=1, **sizes)
    features, images = [torch.randn(2, 8, side, side) for side in (8, 4, 2, 1)], torch.zeros(2, 3, *size)
    masks = np.array([box(size, 4, 4, 12, 12), box(size, 4, 16, 20, 12)])
    targets = [InstanceTargets.of(from_masks(masks, [1, 1]), size), InstanceTargets.of(from_masks([]), size)]
    optimiser = torch.optim.Adam(head.parameters(), 1e-2)
    for _ in range(100):
        optimiser.zero_grad()
        sum(head.losses(features, images, targets, LossSettings()).values()).backward()
        optimiser.step()
    with torch.no_grad():
        found, nothing = (seen[seen.scores > 0.5] for seen in head.eval().objects(features, images))
    assert (found.classes.tolist(), len(nothing)) == ([1, 1], 0)
    learnt = full_masks(found[np.argsort(found.windows[:, 1])], size)
    assert ((learnt & masks).sum((1, 2)) / (learnt | masks).sum((1, 2)) > 0.8).all()
