"""Scores of keypoints, as JSON and for people."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from anysize.tasks.base import Example, score_text
from anysize.tasks.detections import describe_failure

_COLUMNS = {"keypoint_ap": "AP", "mean_error": "Mean error", "median_error": "Median error", "pck": "PCK"}
_COUNTS = {"points": "Keypoints", "missed": "Missed", "false": "False"}


def mean_of_known(scores: Iterable[float | None]) -> float | None:
    known = [score for score in scores if score is not None and not math.isnan(score)]
    return sum(known) / len(known) if known else None


@dataclass(frozen=True, eq=False)
class ChannelScores:
    weighted_ap: float
    ap_at: dict[float, float]
    """By distance. NaN where no point is labelled."""
    errors: np.ndarray
    """(T,) in pixels, one for every labelled point."""
    found: int
    false: int
    """Reported detections with a labelled point within the radius, and without."""


def _figures(channels: Sequence[ChannelScores]) -> dict[str, Any]:
    """APs are means over the channels; the rest pool their points."""
    errors = np.concatenate([channel.errors for channel in channels])
    ap_at = {f"{at:g}": mean_of_known(channel.ap_at[at] for channel in channels) for at in channels[0].ap_at}
    pck_at = {f"{at:g}": 100 * float(np.mean(errors <= at)) if len(errors) else None for at in channels[0].ap_at}
    return {
        "keypoint_ap": mean_of_known(ap_at.values()),
        "weighted_ap": mean_of_known(channel.weighted_ap for channel in channels),
        "mean_error": float(errors.mean()) if len(errors) else None,
        "median_error": float(np.median(errors)) if len(errors) else None,
        "pck": mean_of_known(pck_at.values()),
        "ap_at": ap_at,
        "pck_at": pck_at,
        "points": len(errors),
        "missed": len(errors) - sum(channel.found for channel in channels),
        "false": sum(channel.false for channel in channels),
    }


@dataclass(frozen=True, eq=False)
class KeypointScores:
    channels: dict[str, ChannelScores]
    per_image: dict[str, float | None]
    """Each image's weighted AP."""
    radius: float
    threshold: float
    one_object: bool
    oks_ap: float | None
    chosen: dict[str, Any]
    shown: dict[str, list[Example]] = field(repr=False)

    @property
    def headline(self) -> float:
        return self.foreground_score() or 0.0

    def foreground_score(self) -> float | None:
        return mean_of_known(channel.weighted_ap for channel in self.channels.values())

    def failure(self) -> str | None:
        channels = self.channels.values()
        found, false = sum(channel.found for channel in channels), sum(channel.false for channel in channels)
        labelled = sum(len(channel.errors) for channel in channels)
        return describe_failure(
            "points", correct=found, reported=found + false, labelled=labelled, threshold=self.threshold
        )

    def missed_classes(self) -> list[str]:
        channels = self.channels.items()
        return [name for name, channel in channels if len(channel.errors) and not channel.found + channel.false]

    def calibration(self) -> dict[str, Any]:
        return self.chosen

    def definition(self) -> str:
        errors = (
            "Errors are to each name's best peak, whatever its score."
            if self.one_object
            else f"A missed point's error is the way to the nearest detection, and at least {self.radius:g}."
        )
        return (
            f"Distances are in the images' own pixels. AP and PCK are means over {self._distances()}. In weighted AP, "
            f"a hit counts for less with its error, and for nothing at {self.radius:g}. {errors}"
        )

    def _distances(self) -> str:
        return ", ".join(f"{at:g}" for at in next(iter(self.channels.values())).ap_at) + " px"

    def as_json(self) -> dict[str, Any]:
        return _figures(list(self.channels.values())) | {
            "oks_ap": self.oks_ap,
            "threshold": self.threshold,
            "match_radius": self.radius,
            "per_class": {name: _figures([channel]) for name, channel in self.channels.items()},
            "images": len(self.per_image),
            "per_image": self.per_image,
        }

    def summary(self) -> list[tuple[str, str]]:
        figures = self.as_json()
        labels = {"weighted_ap": "Weighted AP", "keypoint_ap": f"AP at {self._distances()}"}
        labels |= {"mean_error": "Mean error, px", "median_error": "Median error, px"}
        labels |= {"pck": f"PCK at {self._distances()}"} | ({} if self.oks_ap is None else {"oks_ap": "OKS AP"})
        labels["threshold"] = "Score threshold"
        return [
            *((label, score_text(figures[key])) for key, label in labels.items()),
            ("Images", str(figures["images"])),
        ]

    def table(self) -> list[list[str]]:
        rows = [["Keypoint", *_COLUMNS.values(), *_COUNTS.values()]]
        for name, entry in self.as_json()["per_class"].items():
            rows.append([name, *(score_text(entry[key]) for key in _COLUMNS), *(f"{entry[key]:,}" for key in _COUNTS)])
        return rows

    def confusion(self) -> None:
        return None

    def examples(self) -> dict[str, list[Example]]:
        return self.shown
