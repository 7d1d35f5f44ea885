"""A frozen backbone's features of the training views, computed once and kept on disk."""

import hashlib
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from anysize.data.views import Cut, ViewSampler
from anysize.io.atomic import atomic
from anysize.models.parts import Backbone
from anysize.progress import bar, say
from anysize.training.team import Team

FOLDER = "features"
_LARGEST_HALF = float(np.finfo(np.float16).max)


class FeatureCache:
    """Files are named after a view's pixels, so a resumed run and other processes find them, and changed data does not.

    A file is mapped only while a crop is copied from it, which keeps memory flat.
    """

    def __init__(self, backbone: Backbone, views: ViewSampler, folder: Path, team: Team) -> None:
        self._backbone, self._views, self._folder, self._team = backbone, views, folder, team
        self._files: dict[int, list[Path]] = {}

    def maps(self, cuts: Sequence[Cut]) -> list[Tensor]:
        """The backbone's maps (N, C, h, w) on a batch, whose views have been prepared."""
        files = [self._files[cut.view] for cut in cuts]
        maps = []
        for level, stride in enumerate(self._backbone.spec.strides):
            cells = [cut.of(np.load(own[level], mmap_mode="r"), stride) for cut, own in zip(cuts, files, strict=True)]
            maps.append(torch.from_numpy(np.stack(cells)).to(self._team.device).float().permute(0, 3, 1, 2))
        return maps

    def fill(self, seconds: float | None) -> None:
        """Compute this process's share of the views. Those that would take more than `seconds` are given up."""
        started, count = time.monotonic(), len(self._views)
        with bar("Computing features") as show:
            for view in range(self._team.rank, count, self._team.size):
                if seconds is not None and view and time.monotonic() - started > seconds:
                    self._views.limit(view)
                    say(f"There was time for the features of only {view} of the {count} views.")
                    return
                self.prepare(view)
                show((view + 1) / count)

    def clear(self) -> None:
        self._files.clear()
        shutil.rmtree(self._folder, ignore_errors=True)

    def prepare(self, view: int) -> bool:
        """Find or compute a view's features. Return False if its image can no longer be read."""
        if view not in self._files:
            if (pixels := self._views.pixels(view)) is None:
                return False
            pixels = np.ascontiguousarray(pixels)
            name = hashlib.sha256(pixels.data).hexdigest()[:24]
            files = [self._folder / f"{name}.{level}.npy" for level in range(len(self._backbone.spec.strides))]
            if not all(file.exists() for file in files):
                self._compute(pixels, files)
            self._files[view] = files
        return True

    def _compute(self, pixels: np.ndarray, files: list[Path]) -> None:
        images = torch.from_numpy(pixels)[None].to(self._team.device, memory_format=torch.channels_last)
        with torch.no_grad():
            maps = self._backbone.eval()(images)
        for file, planes in zip(files, maps, strict=True):
            cells = planes[0].permute(1, 2, 0).clamp(-_LARGEST_HALF, _LARGEST_HALF).half().contiguous()
            with atomic(file) as temporary:
                np.save(temporary, cells.cpu().numpy())
