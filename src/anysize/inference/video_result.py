"""The prediction for a video in Python, which is computed frame by frame as it is read."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from anysize.analysis.linking import Doubt, Tracker
from anysize.errors import InputError
from anysize.inference.batching import MIN_BATCHED_IMAGES, predict_in_turn, read_ahead
from anysize.inference.inputs import PlaneReader
from anysize.inference.predictor import Predictor
from anysize.io.video import DamagedFrameError, VideoSource
from anysize.progress import say
from anysize.structures.raster import Raster
from anysize.tasks.instance_links import PendingPlane
from anysize.tasks.stacks import StackResult, collect_planes
from anysize.tasks.writer import Outputs


class VideoResult:
    """A result for each frame of a video, or None for a damaged frame. None is kept, so any length fits in memory.

    Iterating predicts the frames in order, and `result[n]` predicts one. `result[a:b]` keeps those frames in a
    `StackResult`. With tracking, every frame before those that are asked for is predicted too.
    """

    def __init__(self, predictor: Predictor, path: Path, outputs: Outputs) -> None:
        self._predictor, self._source, self._outputs = predictor, VideoSource(path), outputs
        self._refs = self._source.refs()
        self._reader = PlaneReader(self._refs, predictor)

    def __repr__(self) -> str:
        return f"VideoResult({self._source.path.name}, {len(self):,} frames)"

    def __len__(self) -> int:
        return len(self._refs)

    @property
    def times(self) -> np.ndarray:
        """(T,) the seconds from the first frame to each frame."""
        return np.array([self._source.index.get_time(frame) for frame in range(len(self))])

    def __iter__(self) -> Iterator[Any]:
        return (result for _, result, _ in self._predict(range(len(self))))

    def __getitem__(self, index: int | slice) -> Any:
        chosen = range(len(self))[index]
        frames = chosen if isinstance(chosen, range) else range(chosen, chosen + 1)
        found: dict[int, tuple[Any, Sequence[Doubt]]] = {}
        # Tracks depend on all earlier frames, and on a few later ones.
        with closing(self._predict(range(len(self)) if self._outputs.track else sorted(frames))) as results:
            while len(found) < len(frames):
                frame, result, doubts = next(results)
                if frame in frames:
                    found[frame] = result, doubts
        if not isinstance(chosen, range):
            return found[chosen][0]
        planes = np.empty(len(frames), object)
        for position, frame in enumerate(frames):
            planes[position] = found[frame][0]
            if planes[position] is None:
                raise InputError(f"frame {frame} is damaged", "Iterate over the result instead.", self._source.path)
        return StackResult(planes, "T", None, [found[frame][1] for frame in frames])

    def __getattr__(self, name: str) -> Any:
        hint = f" Use result[n].{name} for one frame, iterate over the frames, or use result[:] to keep them all."
        raise AttributeError(f"The result for a video has no '{name}'.{'' if name.startswith('_') else hint}")

    def _predict(self, frames: Sequence[int]) -> Generator[tuple[int, Any, Sequence[Doubt]]]:
        predictor, waiting = self._predictor, deque[tuple[int, bool]]()
        tracker = Tracker(self._outputs.animals) if self._outputs.track else None

        def list_pending() -> Iterator[PendingPlane]:
            for frame, predict in predict_in_turn(predictor, opened, batched=len(frames) >= MIN_BATCHED_IMAGES):
                waiting.append((frame, predict is not None))
                if predict is not None:
                    reopen = partial(self._reader.open, self._refs[frame])
                    yield PendingPlane(frame, predict, predictor.call_with_retries, reopen)

        results = collect_planes(predictor.plan.get_task(), list_pending(), 1, tracker, scores=self._outputs.scores)
        with closing(read_ahead(self._open_frames(frames))) as opened:
            while True:
                # The limit applies to the whole process, so it is lifted while the caller has the result.
                with predictor.limit_memory():
                    result = next(results, None)
                while waiting and not waiting[0][1]:
                    yield waiting.popleft()[0], None, ()
                if result is None:
                    return
                yield waiting.popleft()[0], result, tracker.doubts if tracker else ()

    def _open_frames(self, frames: Sequence[int]) -> Iterator[tuple[int, Raster | None]]:
        was_intact = True
        for frame in frames:
            try:
                image = self._reader.open(self._refs[frame])
            except DamagedFrameError:
                image = None
                if was_intact:
                    say(
                        f"Warning: {self._source.path} is damaged at frame {frame:,}. A damaged frame's result is None."
                    )
            was_intact = image is not None
            yield frame, image
