"""The masks of a lens's field of view, which come beside the labels and give the labelled region."""

from collections.abc import Sequence

from anysize.errors import InputError
from anysize.formats.annotations import LABELLED_REGION, Annotation
from anysize.formats.index import FileIndex
from anysize.formats.masks.comparing import read_size
from anysize.formats.masks.names import Pair
from anysize.formats.masks.planes import foreground, open_plane, read_centre
from anysize.formats.rle import encode_values
from anysize.formats.shapes import RunCounts
from anysize.io.scan_cache import scan_in_threads
from anysize.io.views import MappedRaster


def read_fields_of_view(pairs: Sequence[Pair], index: FileIndex) -> dict[Pair, Annotation]:
    """Return the labelled region of each pair that has a readable field of view of its image's size."""

    def read(pair: Pair) -> RunCounts | None:
        assert pair.region is not None
        keys = open_plane(pair.region.ref, by_colour=True).keys
        if keys.size != read_size(pair.image.ref):
            return None
        highest = int(read_centre(keys, 1024).max())
        inside = encode_values(MappedRaster(keys, lambda values: foreground(values, highest)), 0)
        return next((RunCounts.from_rle(rle, keys.size) for rle in inside.values()), None)

    regions = {}
    if index.settings.label_rules > 1 and (chosen := [pair for pair in pairs if pair.region]):
        for pair, shape in scan_in_threads(chosen, read, "Reading fields of view"):
            if pair.region and shape is not None and not isinstance(shape, InputError):
                regions[pair] = Annotation(LABELLED_REGION, shape)
                message = "Only the area inside these masks of the field of view is trained on and scored."
                index.log.add("note", message, pair.region.path)
    return regions
