"""Caching a frozen backbone's features of the views that training draws its crops from."""

import hashlib
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anysize.data.sampling import ViewCrop, ViewSampler
from anysize.distributed.world import World
from anysize.io.atomic import atomic
from anysize.models.parts import Backbone
from anysize.ops.devices import get_memory_format
from anysize.ops.precision import use_precision
from anysize.progress import bar, say

FEATURE_FOLDER = "features"
_MAX_FLOAT16 = float(np.finfo(np.float16).max)


class FeatureCache:
    """Stores a frozen backbone's features of each augmented view on disk, so that they are computed only once.

    Files are named by a hash of the view's pixels, so resumed runs and other ranks reuse them only for unchanged data.
    Only the rows of a crop are read from a file.
    """

    def __init__(
        self, backbone: Backbone, views: ViewSampler, folder: Path, device: torch.device, precision: str
    ) -> None:
        self._backbone, self._views, self._folder, self._device = backbone, views, folder, device
        self._precision, self._strides = precision, backbone.spec.strides
        self.is_filled = False
        self._files: dict[int, list[Path]] = {}
        """For each prepared view, one file for each of the backbone's feature maps."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy in a worker process only finds and reads the files."""
        return vars(self) | {"_backbone": None}

    def read(self, crops: Sequence[ViewCrop]) -> list[Tensor]:
        """Return the backbone's float16 maps (N, C, h, w) for a batch of crops whose views have been prepared."""
        maps = []
        for level, stride in enumerate(self._strides):
            arrays = [_read_crop(self._files[crop.view][level], crop, stride) for crop in crops]
            maps.append(torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2))
        return maps

    def fill(self, seconds: float | None, world: World) -> None:
        """Prepare this rank's share of the views. If that takes more than `seconds`, the later views are not used."""
        started, count = time.monotonic(), len(self._views)
        with bar("Computing features") as show:
            for view in range(world.rank, count, world.size):
                if seconds is not None and view > 0 and time.monotonic() - started > seconds:
                    self._views.limit(view)
                    say(f"There was time for the features of only {view} of the {count} views.")
                    break
                self.prepare(view)
                show((view + 1) / count)
        self.is_filled = True
        world.barrier()

    def prepare(self, view: int) -> bool:
        """Find or compute a view's features. Return False if its image can no longer be read."""
        if view not in self._files:
            if (pixels := self._views.render_view(view)) is None:
                return False
            pixels = np.ascontiguousarray(pixels)
            name = hashlib.sha256(pixels.data).hexdigest()[:24]
            files = [self._folder / f"{name}.{level}.npy" for level in range(len(self._strides))]
            if not all(file.exists() for file in files):
                self._compute(pixels, files)
            self._files[view] = files
        return True

    def delete(self) -> None:
        self._files.clear()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _compute(self, pixels: np.ndarray, files: list[Path]) -> None:
        """Run the backbone on one view (C, H, W), and store each feature map as (h, w, C) float16."""
        images = torch.from_numpy(pixels)[None].to(self._device, memory_format=get_memory_format(self._device))
        with use_precision(self._device, self._precision), torch.no_grad():
            maps = self._backbone.eval()(images)
        for file, features in zip(files, maps, strict=True):
            stored = features[0].permute(1, 2, 0).clamp(-_MAX_FLOAT16, _MAX_FLOAT16).half().contiguous()
            with atomic(file) as temporary:
                np.save(temporary, stored.cpu().numpy())


def _read_crop(path: Path, crop: ViewCrop, stride: int) -> np.ndarray:
    """Read the rows of a crop from a view's feature map (h, w, C), and return the crop."""
    with path.open("rb") as file:
        np.lib.format.read_magic(file)
        (_, width, channels), _, dtype = np.lib.format.read_array_header_1_0(file)
        top, height, row_values = crop.window.top // stride, crop.window.height // stride, width * channels
        rows = np.fromfile(file, dtype, height * row_values, offset=top * row_values * dtype.itemsize)
    return crop._replace(window=crop.window._replace(top=0)).apply(rows.reshape(height, width, channels), stride)
