"""Labels that are stored as a binary mask file for each object, or for each class."""

from collections import Counter
from collections.abc import Sequence

from anysize.data.annotated.documents import UNNAMED, Category, Mark, Tally
from anysize.data.annotated.mask_runs import Regions, read_regions
from anysize.data.annotated.pieces import pieces_of, spans_by_value
from anysize.data.masks.legend import is_background
from anysize.data.masks.pairing import Pair
from anysize.data.masks.planes import foreground, open_plane
from anysize.data.masks.tally import NOISE
from anysize.formats.settings import DataSettings
from anysize.geometry import Window
from anysize.io.views import Mapped
from anysize.structures.raster import blocks


def _repeats_a_class(pair: Pair) -> bool:
    return len({name for _, name in pair.parts}) < len(pair.parts)


def task_of_parts(pairs: Sequence[Pair]) -> str:
    """Objects, if most images have several files of one class."""
    return "instance" if 2 * sum(map(_repeats_a_class, pairs)) >= len(pairs) else "semantic"


def part_marks(pairs: Sequence[Pair], task: str, settings: DataSettings, tally: Tally) -> dict[Pair, list[Mark]]:
    are_objects = any(map(_repeats_a_class, pairs))
    divided = task == "instance" and (settings.ids == "classes" if settings.ids else not are_objects)

    def find(pair: Pair) -> Regions:
        for place, (file, name) in enumerate(pair.parts):
            if is_background(name):
                continue
            plane = open_plane(file.path, by_colour=True)
            top = max(int(plane.keys.read(window).max()) for window in blocks(Window.of(plane.keys.size)))
            if top <= NOISE * plane.lossy:
                continue
            marked = Mapped(plane.keys, lambda keys, top=top: foreground(keys, top))  # type: ignore[misc]
            found = pieces_of(marked, 0, file.path)[1] if divided else [spans_by_value(marked, 0)[1]]
            yield from (((place, top), spans, marked.size) for spans in found)

    results = read_regions(pairs, lambda pair: [file.path for file, _ in pair.parts], find, f"parts {divided}", tally)
    names = {name for pair in pairs for _, name in pair.parts if not is_background(name)}
    tops = Counter(top for found in results.values() for (_, top), _ in found)
    # One class keeps the masks' own value, so that predictions look like them.
    value = next(
        (top for top, _ in tops.most_common(1) if len(names) == 1 and task == "semantic" and top < 1 << 16), None
    )
    example = max(pairs, key=lambda pair: len(pair.parts))
    tally.add(
        "note",
        f"Each mask file marks one {'object' if are_objects else 'class'}, as the {len(example.parts):,} of "
        f"{example.image.name} do, and they are read for the task {task}; --task settles that, and "
        "--set data.masks=TEXT takes only those whose paths hold the text.",
    )
    return {
        pair: [Mark(Category(pair.parts[place][1] or UNNAMED.name, value), shape) for (place, _), shape in found]
        for pair, found in results.items()
    }
