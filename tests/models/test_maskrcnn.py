import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou

from anysize import InputError
from anysize.models.heads.maskrcnn import boxes
from anysize.models.heads.maskrcnn.proposals import AnchorScores, ProposalNetwork, proposal_losses
from anysize.models.heads.maskrcnn.roi_heads import RoiPooler, crop_true_masks, paste_mask, sample_rois
from anysize.models.network import build_network
from anysize.models.targets import InstanceTargets
from maskrcnn_kit import example, model_settings, network, nothing
from objects import box, disc, from_masks, full_masks, scene

FIRST = torch.zeros(1, dtype=torch.long)


def find_objects(model, images):
    return model.eval().head.objects(model.features(images), images)


@given(st.integers(0, 10**6))
def test_packed_masks_are_sampled_as_whole_ones_would_be(seed):
    torch.manual_seed(seed)
    objects, size = scene((23, 31), seed), (23, 31)
    grid = torch.rand(len(objects), 1, 200, 2) * 2.4 - 1.2
    expected = F.grid_sample(torch.from_numpy(full_masks(objects, size))[:, None].float(), grid, align_corners=False)
    x, y = ((grid[:, 0] + 1) / 2 * torch.tensor(size[::-1])).unbind(2)
    sampled = InstanceTargets.of(objects, size).sample(torch.arange(len(objects)), x, y)
    torch.testing.assert_close(sampled, expected[:, 0, 0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("cells", "least_iou"), [(14, 0.96), (28, 0.99), (56, 1)])
def test_a_target_pasted_back_is_the_object_without_a_shift(cells, least_iou):
    size = 60, 70
    mask = disc(size, 31.3, 27.8, 14) & ~box(size, 0, 0, 25, 29)
    on = torch.tensor([[14.3, 9.6, 49.1, 44.9]])
    true, _ = crop_true_masks([InstanceTargets.of(from_masks([mask]), size)], [on], [FIRST], cells)
    patch, pasted = paste_mask(true[0].numpy() - 0.5, on[0].tolist(), size), np.zeros(size, bool)
    pasted[patch.window.slices] = patch.mask
    assert (pasted & mask).sum() / (pasted | mask).sum() >= least_iou
    assert np.argwhere(pasted).mean(0) == pytest.approx(np.argwhere(mask).mean(0), abs=0.15)


def test_anchors_lie_on_the_centres_of_cells_of_the_stated_stride():
    proposer = ProposalNetwork(1, (4, 8, 16, 32), (32, 512), (4.0,), None)
    anchors = proposer([torch.zeros(1, 1, 800 // stride, 800 // stride) for stride in (4, 8, 16, 32)]).anchors
    assert len(anchors) == 200**2 + 13**2
    assert anchors[1].tolist() == [6 - 8, 2 - 32, 6 + 8, 2 + 32]
    assert anchors[-1].tolist() == [800 - 128, 800 - 512, 800 + 128, 800 + 512]


def test_matching_in_groups_equals_matching_at_once(monkeypatch):
    torch.manual_seed(0)
    some, objects = (torch.rand(count, 2, 2).cumsum(1).flatten(1) for count in (50, 9))
    monkeypatch.setattr(boxes, "_MAX_PAIRS", 100)
    overlap, nearest, is_best = boxes.match_boxes(some, objects)
    pairs = box_iou(objects, some)
    torch.testing.assert_close((overlap, nearest), tuple(pairs.max(0)))
    assert set(is_best.nonzero()[:, 0].tolist()) == set(pairs.argmax(1).tolist())


def test_crowds_and_padding_are_not_taught_as_background():
    size = 40, 90
    objects = from_masks([box(size, 0, 0, 40, 30), box(size, 2, 2, 6, 6)], crowd=[True, False])
    valid = box(size, 0, 0, 40, 60)
    targets = [InstanceTargets.of(objects.restrict_to(valid), valid)]
    on_crowd, on_ground, on_padding, on_object = [9, 9, 29, 29], [35, 9, 55, 29], [65, 9, 85, 29], [2, 2, 8, 8]
    candidates = torch.tensor([on_crowd, on_ground, on_padding, on_object]).float()
    logits = torch.zeros(1, 4, requires_grad=True)
    proposal_losses(AnchorScores(candidates, logits, torch.zeros(1, 4, 4)), targets)["objectness"].backward()
    assert logits.grad.sign().tolist() == [[0, 1, 0, -1]]
    regions = sample_rois([candidates], targets, 1, 64, 0.5)
    assert [region in regions.boxes.tolist() for region in candidates.tolist()] == [False, True, False, True]
    _, known = crop_true_masks(targets, [torch.tensor([[0.0, 0, 10, 10]])], [FIRST], 10)
    assert np.array_equal(known[0], box((10, 10), 2, 2, 6, 6))


def test_a_region_is_pooled_from_its_own_level_or_from_the_maximum_of_all():
    maps = [torch.full((1, 1, 512 // stride, 512 // stride), value) for stride, value in ((4, 1.0), (8, 7), (16, 3))]
    regions = torch.tensor([[0.0, 0, side, side] for side in (10, 111, 112, 224, 500)]), FIRST.repeat(5), 1
    assert RoiPooler(maps, (4, 8, 16), "level", 2)(*regions).flatten().tolist() == pytest.approx([1, 1, 7, 3, 3])
    assert RoiPooler(maps, (4, 8, 16), "max", 2)(*regions).flatten().tolist() == pytest.approx([7] * 5)


@pytest.mark.parametrize("options", [{}, {"pooling": "max", "per_class": True, "norms": False, "mask_size": 14}])
@pytest.mark.parametrize(("bands", "size"), [(1, (1, 1)), (3, (37, 53)), (5, (2, 67))])
def test_any_size_runs_with_objects_with_none_and_with_nothing_labelled(bands, size, options):
    model, images = network(bands, min_score=0, **options), torch.randn(1, bands, *size)
    unlabelled = InstanceTargets.of(from_masks([]).restrict_to(np.zeros(size, bool)), np.zeros(size, bool))
    for targets in (InstanceTargets.of(from_masks([box(size, 0, 0, 9, 9)]), size), *nothing(size), unlabelled):
        losses = model.losses(images, [targets])
        sum(losses.values()).backward()
        assert list(losses) == ["objectness", "proposal_box", "class", "box", "mask"]
        assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.grad is not None)
    assert sum(losses.values()) == 0
    torch.nn.init.constant_(model.head.mask_branch.predictor.bias, 50)
    (found,) = find_objects(model, images)
    assert len(found) and found.boxes.min() >= 0 and (found.boxes[:, 2:] <= size[::-1]).all()


@pytest.mark.parametrize(
    "parts",
    [
        {"backbone": {"kind": "resnet", "depth": 18, "width": 4, "stem_width": 4, "stem_output": True}},
        {"backbone": {"kind": "dilated"}},
        {"backbone": {"kind": "vit", "width": 8, "heads": 1}, "neck": {"kind": "pyramid"}},
    ],
)
def test_other_backbones_are_trained_through_it(parts):
    model = build_network(model_settings().model_copy(update=parts), 3, 2)
    images, _, targets = example()
    model.losses(images, targets)["mask"].backward()
    assert any(parameter.grad is not None and parameter.grad.any() for parameter in model.backbone.parameters())


def test_one_image_is_learnt_to_the_pixel():
    model, (images, masks, targets) = network(train_proposals=40, mask_size=20), example()
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.02, 240)
    # After half as many steps, rounding still decides whether a second box on an object scores over one half.
    for _ in range(240):
        optimiser.zero_grad()
        sum(model.losses(images, targets).values()).backward()
        optimiser.step()
        schedule.step()
    (found,) = find_objects(model, images)
    found = found[found.scores > 0.5]
    assert sorted(found.classes) == [0, 1]
    for label, mask in zip(found.classes, full_masks(found, (48, 64)), strict=True):
        assert (mask & masks[label]).sum() / (mask | masks[label]).sum() > 0.9


def test_limits_grow_with_the_input_so_that_a_large_one_is_not_cut_short():
    model = network(min_score=0, max_objects=3, limits_side=32).eval()
    torch.nn.init.constant_(model.head.mask_branch.predictor.bias, 50)
    assert [len(find_objects(model, torch.randn(1, 3, side, side))[0]) for side in (32, 64)] == [3, 12]


@pytest.mark.parametrize("options", [{"mask_size": 27}, {"anchor_strides": (4,)}, {"anchor_sizes": ()}])
def test_options_that_cannot_be_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        network(**options)
