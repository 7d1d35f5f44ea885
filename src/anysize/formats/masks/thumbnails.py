"""Small copies of masks, for telling how the several masks of one image relate to each other."""

from functools import cached_property

import numpy as np

from anysize.formats.masks.comparing import read_thumbnail
from anysize.formats.masks.names import follows_first_rules
from anysize.formats.masks.planes import COLOUR, find_edges, foreground, has_flat_areas, open_plane, unpack_colours
from anysize.io.source import ImageRef

_MAX_TINT = 8


class MaskThumbnail:
    """A mask's keys at a small fixed size, so that any two masks can be compared pixel by pixel."""

    def __init__(self, mask: ImageRef) -> None:
        plane = open_plane(mask, by_colour=True).keys
        self.keys = read_thumbnail(plane)[:, :, 0].astype(np.int64)
        levels = unpack_colours(self.keys)
        if self.keys.max() >= COLOUR and np.ptp(levels, axis=0).max() <= _MAX_TINT:
            # A GIF's palette may hold black and white that are slightly tinted.
            self.keys = np.where(levels[1] <= _MAX_TINT, 0, levels[1])
        self.full_size = plane.size
        counts = np.unique(self.keys, return_counts=True)[1]
        # A cut-out of the image on black is flat only in its background.
        is_cut_out = self.keys.max() >= COLOUR and len(counts) > max(256, 0.3 * (counts.sum() - counts.max()))
        self.has_flat_areas = has_flat_areas(plane, allow_noise=True) and (follows_first_rules() or not is_cut_out)
        self.max_key = int(self.keys.max())
        self.foreground = foreground(self.keys, self.max_key)

    def is_binary(self) -> bool:
        """Return whether the mask has one value on black, apart from antialiased edges."""
        top = self.max_key
        if top < 128 or top >= COLOUR:
            return bool(np.isin(self.keys, (0, top)).all())
        _, counts = np.unique(self.keys[(self.keys > top / 8) & (self.keys < 7 * top / 8)], return_counts=True)
        return bool(counts.max(initial=0) <= 0.02 * self.foreground.sum())

    @cached_property
    def main_values(self) -> np.ndarray:
        """The keys without those of antialiased edges and specks, the commonest first."""
        keys, counts = np.unique(self.keys, return_counts=True)
        order = np.argsort(-counts)
        return keys[order][counts[order] >= 0.03 * (counts.sum() - counts.max())]

    def measure_overlap(self, other: "MaskThumbnail") -> float:
        """Return the best IoU of one of this mask's two main values with all that `other` marks."""
        marked = other.keys != (0 if 0 in other.main_values else other.main_values[0])
        regions = (self.keys == key for key in self.main_values[:2])
        return max(float((region & marked).sum() / (region | marked).sum()) for region in regions)

    def is_derivable_from(self, other: "MaskThumbnail") -> bool:
        """Return whether this mask is a function of the values of `other`, and so adds no information."""
        fine, coarse = (np.unique(mask.keys, return_inverse=True)[1].ravel() for mask in (other, self))
        combinations, counts = np.unique(fine * (coarse.max() + 1) + coarse, return_counts=True)
        explained = np.zeros(fine.max() + 1, np.int64)
        np.maximum.at(explained, combinations // (coarse.max() + 1), counts)
        # The errors are compared with the foreground area, or any two sparse masks would agree.
        return bool(len(fine) - explained.sum() <= 0.02 * (len(fine) - np.bincount(coarse).max()))

    def is_computed_from(self, other: "MaskThumbnail") -> bool:
        """Return whether this is the outline of the regions of `other`, or the distance to their edges."""
        import cv2

        edges = find_edges(other.keys)
        if not edges.any() or not self.keys.any():
            return False
        distances = cv2.distanceTransform((~edges).astype(np.uint8), cv2.DIST_L2, 3)
        if self.is_binary():
            # The thumbnail of a small mask is enlarged, and so are its lines.
            reach = 2.5 * max(len(edges) / min(self.full_size), 1)
            to_outline = cv2.distanceTransform((~self.foreground).astype(np.uint8), cv2.DIST_L2, 3)
            # Two people's masks of thin vessels also lie along each other's edges, but they leave no interior free.
            interior = (other.keys > 0) & (distances > reach)
            is_hollow = interior.sum() > 0.02 * (other.keys > 0).sum() and self.foreground[interior].mean() < 0.2
            on_edges, covered = np.mean(distances[self.foreground] <= reach), np.mean(to_outline[edges] <= reach)
            return bool(is_hollow and on_edges > 0.95 and covered > 0.8)
        inside = other.keys > 0
        if len(np.unique(self.keys[inside])) < 5 or distances[inside].std() == 0:
            return False
        return bool(np.corrcoef(self.keys[inside], distances[inside])[0, 1] > 0.7)
