"""The `keypoints` section of a plan."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from anysize.settings import Settings, Share
from anysize.structures.point_names import PointNames


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace(",", " ").split()
    return [value] if isinstance(value, int | float) else value


_Numbers = Annotated[tuple[PositiveFloat, ...], BeforeValidator(_as_list), Field(min_length=1)]


class KeypointSettings(Settings):
    sigma: Annotated[float, Field(ge=0.5, le=64)] = 2.0
    """Of the Gaussians, in working pixels. At least three quarters of the head's stride is used."""
    separation: PositiveInt | None = None
    """Of two peaks in one heatmap within this many working pixels, the lower is dropped. None: sigma."""
    threshold: Share | None = None
    """The least score of a point that is reported. None: `calibrated_threshold`."""
    calibrated_threshold: Share = 0.2
    """What validation chose."""
    max_points: PositiveInt | None = None
    """The most that one heatmap of an image gives."""
    one_object: bool | None = None
    """Give each name's best point alone, and all in one annotation. None: if the data had one object an image."""
    distances: _Numbers = (2.0, 4.0)
    """In the image's own pixels: where AP and PCK are measured."""
    match_radius: PositiveFloat = 8.0
    """In the image's own pixels: a labelled point with no detection this near is missed."""
    oks_sigmas: _Numbers | None = None
    """One for all keypoints, or one for each. None: COCO's for its person, and else 0.1."""

    @property
    def least_score(self) -> float:
        return self.calibrated_threshold if self.threshold is None else self.threshold

    def has_one_object(self, names: PointNames) -> bool:
        return names.one_object if self.one_object is None else self.one_object
