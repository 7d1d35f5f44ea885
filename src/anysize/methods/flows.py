"""Instance segmentation by flows: a dense head predicts the foreground, a vector to each object's centre, and classes.

The channels are the foreground's logit, the flow's y and x, and, if there are several classes, a logit for each. They
are blended across tiles before objects are decoded, so tiles leave no seams and there is no limit on objects.
"""

import math
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from anysize.data.warp import warp_image
from anysize.geometry import Size, Transform, Window
from anysize.methods.base import Method
from anysize.methods.objects import InstancePrediction, crop_to_valid, sort_by_score
from anysize.methods.settings import InstanceSettings
from anysize.models.heads.dense import DenseHead
from anysize.models.layers import resize_like
from anysize.models.network import Network
from anysize.models.parts import Head
from anysize.models.settings import LossSettings
from anysize.ops.devices import make_constant
from anysize.ops.fields import Field, require_finite
from anysize.ops.flows import label_objects, make_flows
from anysize.structures import IGNORE, Labels, Schema
from anysize.structures.masks import CroppedMask
from anysize.structures.objects import Objects
from anysize.structures.raster import Raster
from anysize.tiling.sweep import Sweep, SweepSchedule, TileCost
from anysize.tiling.view import View, ViewGrid

FLOW_GAIN = 3.0
"""The head predicts unit flows times this, which is about the size of a confident logit."""
_FLOW_WEIGHT = 4.0
_WEIGHT_RANGE = 0.7, 3.0
_CONTACT_RADIUS, _CONTACT_WEIGHT = 3, 3.0
"""Few pixels lie where objects touch, but they decide the count."""
_SPECK_PIXELS = 4
"""An object of this many working pixels gets half its score. The planner scales typical ones to far more."""
_OBJECT_BYTES = 48
"""The memory for an object's columns. Its mask is counted separately."""
_DECODING_BYTES_PER_PIXEL = 80
_MAX_OBJECT_SIDE = 1536
"""A longer object, in working pixels, is cut, since it must be decoded in one piece."""


class FlowTargets(NamedTuple):
    classes: Tensor
    """(N, H, W) int16: 0 on the background, 1 + the class index in objects, and IGNORE on unlabelled pixels."""
    flows: Tensor
    """(N, 2, H, W) float32."""
    weights: Tensor
    """(N, H, W) float32. A pixel of a small object counts more than one of a large object, and so does a contact."""


def _find_contacts(ids: np.ndarray) -> np.ndarray:
    """Return (H, W) bool for the pixels that have two different objects nearby."""
    nearby = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * _CONTACT_RADIUS + 1,) * 2)
    values = ids.astype(np.float32)
    return cv2.dilate(values, nearby) > cv2.erode(np.where(ids > 0, values, np.float32("inf")), nearby)


def _paint_targets(labels: Labels) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return one sample's classes and flows, each pixel's object area, and the contacts. Small objects are on top."""
    objects, labelled = labels.objects, labels.labelled_mask()
    assert objects is not None
    classes = np.where(labelled, 0, IGNORE).astype(np.int16)
    ids, areas = np.zeros(labelled.shape, np.int32), objects.pixel_counts()
    for index in np.lexsort((-areas, ~objects.crowd)).tolist():
        window, mask = objects.patch(index)
        classes[window.slices][mask] = IGNORE if objects.crowd[index] else 1 + objects.classes[index]
        ids[window.slices][mask] = 0 if objects.crowd[index] else 1 + index
    return classes, make_flows(ids), np.append(0, areas).astype(np.float32)[ids], _find_contacts(ids)


def flow_losses(outputs: Tensor, targets: FlowTargets, settings: LossSettings) -> dict[str, Tensor]:
    """Return the losses of outputs (N, channels, H, W). They are means over objects' pixels, however few those are."""
    is_object = targets.classes > 0
    weights = targets.weights * (targets.classes != IGNORE)
    if settings.class_weights is not None:
        weights = weights * make_constant([1, *settings.class_weights], weights)[targets.classes.long().clamp(min=0)]
    # In a batch of few objects, dividing by their area alone would give huge gradients.
    total = (weights * is_object).sum() + 0.1 * weights.sum() + 1
    foreground = F.binary_cross_entropy_with_logits(outputs[:, 0], is_object.float(), weights, reduction="sum")
    errors = (outputs[:, 1:3] / FLOW_GAIN - targets.flows).square().sum(1)
    losses = {"foreground": foreground / total, "flows": _FLOW_WEIGHT * (errors * weights * is_object).sum() / total}
    if outputs.shape[1] > 3:
        errors = F.cross_entropy(outputs[:, 3:], (targets.classes.long() - 1).clamp(min=0), reduction="none")
        losses["class"] = (errors * weights * is_object).sum() / total
    return losses


class Flows(Method):
    """Suits many touching objects of any shape. Objects cannot overlap, and each must be connected."""

    def __init__(self, settings: InstanceSettings) -> None:
        self.settings = settings

    def channels(self, schema: Schema) -> int:
        return 3 if len(schema.classes) == 1 else 3 + len(schema.classes)

    def targets(self, labels: Sequence[Labels]) -> FlowTargets:
        classes, flows, areas, contacts = map(np.stack, zip(*map(_paint_targets, labels), strict=True))
        weights, is_object = np.ones_like(areas), areas > 0
        if is_object.any():
            inverse_sides = areas[is_object] ** -0.5
            weights[is_object] = np.clip(inverse_sides / inverse_sides.mean(), *_WEIGHT_RANGE)
        weights[contacts] *= _CONTACT_WEIGHT
        return FlowTargets(*map(torch.from_numpy, (classes, flows, weights)))

    def losses(
        self, network: Network, images: Tensor, targets: FlowTargets, cached: list[Tensor] | None = None
    ) -> dict[str, Tensor]:
        features = network.features(images, cached)
        heads = {"": network.head} | {f"auxiliary{index}.": head for index, head in enumerate(network.auxiliary)}
        losses: dict[str, Tensor] = {}
        for prefix, head in heads.items():
            assert isinstance(head, DenseHead)
            outputs = resize_like(head(features, images).float(), images, head.align_corners)
            terms = flow_losses(outputs, targets, network.loss)
            losses |= {prefix + name: head.loss_weight * loss for name, loss in terms.items()}
        return losses

    def decode(self, network: Network, tiles: Tensor) -> list[Field]:
        return network.fields(tiles)

    def merge(self, image: Raster, views: Sequence[View], head: Head, schema: Schema) -> "FlowPrediction":
        return FlowPrediction(image, views, schema, self.settings)

    def merge_bytes(
        self, size: Size, views: Sequence[ViewGrid], head: Head, schema: Schema, tile: TileCost | None, scores: bool
    ) -> int:
        assert tile is not None
        size = _get_decoding_size(views)
        largest_window = math.prod(min(side, _MAX_OBJECT_SIDE) for side in size)
        sweep_bytes = SweepSchedule(views, size, tile, self.settings.margin).min_bytes()
        return sweep_bytes + (_DECODING_BYTES_PER_PIXEL + 4 * tile.channels) * largest_window // 2


def _get_decoding_size(views: Sequence[ViewGrid]) -> Size:
    return sorted(view.size for view in views)[len(views) // 2]


class _Found(NamedTuple):
    mask: CroppedMask
    class_index: int
    score: float


def _find_first_pixel(cropped: CroppedMask) -> Window:
    return Window(cropped.window.top, cropped.window.left + int(cropped.mask[0].argmax()), 1, 1)


class FlowPrediction(InstancePrediction):
    """Decodes each block with a margin, and keeps the objects whose first pixel is in the block.

    An object that reaches beyond the margin is decoded again in a larger window, so blocks do not change the result.
    """

    def _find_objects(self, region: Window) -> Objects:
        size = _get_decoding_size(self._views)
        transform = Transform.identity(self.image.size).resize(size)
        classes, scores = array("q"), array("d")

        def find_masks() -> Iterator[CroppedMask]:
            for found in self._search_blocks(transform, region):
                classes.append(found.class_index)
                scores.append(found.score)
                yield found.mask

        objects = Objects.of(find_masks(), classes, scores=scores)
        if size != self.image.size:
            objects = objects.warp(Transform.identity(size).resize(self.image.size))
        # Sorting by position first makes the order of equal scores independent of the blocks.
        objects = objects[np.lexsort(objects.windows.T[::-1])]
        return sort_by_score(crop_to_valid(objects, self.image, region))

    def find_counted(self, objects: Objects) -> np.ndarray:
        assert objects.scores is not None
        return objects.scores >= self.settings.score_threshold

    def _search_blocks(self, transform: Transform, region: Window) -> Iterator[_Found]:
        sweep, margin = Sweep(self._views, transform.canvas), self.settings.margin
        # Objects are followed a little beyond the region, where their parts may join.
        searched = transform.inverse().crop(region).source_window().grow(margin).intersect(Window.of(sweep.size))
        area_scale = max(math.prod(self.image.size) / math.prod(sweep.size), 1)
        result_bytes, done = 0.0, 0
        for block in (block for panel in sweep.panels(searched, margin=margin) for block in panel.blocks):
            window = block.grow(margin).intersect(searched)
            kept = {}
            for part in self._decode(sweep, transform, window, block):
                found = self._complete(sweep, transform, part, window, block, searched)
                if found is not None and (first := _find_first_pixel(found.mask)).intersect(block).area:
                    kept[first] = found  # Parts that the window separated may be one object.
            for found in kept.values():
                if found.score >= self.settings.min_score:
                    result_bytes += _OBJECT_BYTES + area_scale * found.mask.window.area / 8
                    yield found
            done += block.area
            self._views[0].check_results(int(result_bytes), done / searched.area)

    def _complete(
        self, sweep: Sweep, transform: Transform, found: _Found, window: Window, block: Window, searched: Window
    ) -> _Found | None:
        """Return the whole of an object that `window` may cut. If it is too long, return its part in `block`."""
        in_block = None
        while (needed := found.mask.window.grow(1).intersect(searched)).intersect(window) != needed:
            in_block = in_block or found.mask.clip(block)
            assert in_block is not None
            side = max(found.mask.window.size)
            margin = min(max(side // 2, self.settings.margin), (_MAX_OBJECT_SIDE - side) // 2)
            if margin < 2:
                remedy = "Train with a lower data.scale, or with --model maskrcnn."
                self._views[0].warn(f"An object of over {_MAX_OBJECT_SIDE} working pixels is cut into parts. {remedy}")
                return found._replace(mask=in_block)
            window = found.mask.window.grow(margin).intersect(searched)
            if (larger := next(self._decode(sweep, transform, window, _find_first_pixel(in_block)), None)) is None:
                return None
            found = larger
        return found

    def _decode(self, sweep: Sweep, transform: Transform, window: Window, block: Window) -> Iterator[_Found]:
        """Yield the objects of `window` that have a pixel in `block`."""
        from scipy import ndimage

        planes = self._average_views(sweep, window)
        foreground = planes[0] > 0
        if self.image.may_have_nodata:
            foreground &= warp_image(self.image, transform.crop(window))[1]
        ids = label_objects(foreground, planes[1:3] / FLOW_GAIN, self.settings.min_divergence)
        pixel_ids, values = ids[foreground], planes[:, foreground]
        # The network predicts the mean of the flows that it thinks possible, so a short one is a doubtful one.
        confidence = np.minimum(np.hypot(values[1], values[2]) / FLOW_GAIN, 1) / (1 + np.exp(-values[0]))
        scores = np.bincount(pixel_ids, confidence) / (np.bincount(pixel_ids) + _SPECK_PIXELS)
        classes = np.zeros(len(scores), np.int64)
        if len(values) > 3:
            classes = np.argmax([np.bincount(pixel_ids, logits) for logits in values[3:]], axis=0)
        for number, (rows, columns) in enumerate(ndimage.find_objects(ids), 1):
            box = Window.between(rows.start, columns.start, rows.stop, columns.stop).shift(window.top, window.left)
            if (shared := box.intersect(block)).area:
                mask = CroppedMask(box, ids[rows, columns] == number)
                if shared == box or mask.part(shared).any():
                    yield _Found(mask, classes[number], scores[number])

    def _average_views(self, sweep: Sweep, window: Window) -> np.ndarray:
        with torch.no_grad():
            planes = torch.stack([field.read(window) for field in sweep.fields])
        for view_planes, view in zip(planes, self._views, strict=True):
            if view.mirrored:
                view_planes[2].neg_()
        require_finite(planes)
        return planes.mean(0).cpu().numpy()
