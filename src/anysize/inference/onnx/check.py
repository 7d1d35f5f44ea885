"""Comparing what two runtimes make of the same images."""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from anysize.geometry import Size, describe
from anysize.inference.onnx.cuts import RegionCut
from anysize.inference.onnx.session import bands_of
from anysize.models.heads.maskrcnn.masks import Detections
from anysize.structures import InputSpec

Runtime = Callable[[Tensor], Mapping[str, Tensor]]

_ROUNDING = 1e-5
_UNMATCHED_SHARE = 0.1
"""Of objects. Rounding decides between two of nearly equal score, and whether one reaches a threshold."""


def trial_images(spec: InputSpec, sizes: Sequence[Size]) -> dict[str, Tensor]:
    """By name, images (1, C, H, W) in their own units: a blank one, noise, and patches at each of `sizes`."""
    generator = torch.Generator().manual_seed(0)

    def noise(height: int, width: int) -> Tensor:
        return torch.randn(1, spec.channels, height, width, generator=generator)

    images = {"a blank image": torch.zeros(1, spec.channels, *sizes[0]), "noise": noise(*sizes[0])}
    for size in sizes:
        patches = F.interpolate(noise(size[0] // 20 + 1, size[1] // 20 + 1), size)
        images[f"patches of {describe(size)}"] = patches + 0.1 * noise(*size)
    return {name: image * bands_of(spec.std) + bands_of(spec.mean) for name, image in images.items()}


def disagreement(runtime: Runtime, reference: Runtime, images: Mapping[str, Tensor], tolerance: float) -> str | None:
    """The first way in which `runtime` differs from `reference`, in words."""
    unmatched = objects = 0
    for title, image in images.items():
        actual, expected = dict(runtime(image)), dict(reference(image))
        if not all(values.isfinite().all() for values in (*actual.values(), *expected.values())):
            return f"on {title}, the values are not finite"
        for names in (Detections._fields, RegionCut.names):
            if names[0] in expected:
                found, wanted = (Detections(*map(outputs.pop, names)) for outputs in (actual, expected))
                # On a blank image all places score alike, and rounding picks among them.
                if (image != image[:, :, :1, :1]).any():
                    count = max(len(found.scores), len(wanted.scores))
                    objects, unmatched = objects + count, unmatched + count - _matches(found, wanted, tolerance)
        for name, values in expected.items():
            if not _close(actual[name], values, tolerance):
                return f"on {title}, '{name}' differs"
    return f"{unmatched} of {objects} objects differ" if unmatched > max(_UNMATCHED_SHARE * objects, 1) else None


def _close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    if actual.shape != expected.shape:
        return False
    error, size = (values.double().square().mean().sqrt() for values in (actual - expected, expected))
    return bool(error <= tolerance * size + _ROUNDING)


def _matches(found: Detections, wanted: Detections, tolerance: float) -> int:
    """How many of the wanted objects were found, in any order."""
    if not (len(found.scores) and len(wanted.scores)):
        return 0
    rows = [torch.cat([column.reshape(len(column), -1).double() for column in each], dim=1) for each in (wanted, found)]
    return sum(
        bool(found.classes[nearest] == wanted.classes[row])
        and all(_close(mine[nearest], theirs[row], tolerance) for mine, theirs in zip(found, wanted, strict=True))
        for row, nearest in enumerate(torch.cdist(rows[0], rows[1]).argmin(1))
    )
