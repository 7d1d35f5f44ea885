"""Finding the inputs of a prediction job, and naming their outputs."""

import glob
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, count
from pathlib import Path, PurePosixPath

from anysize.errors import InputError
from anysize.inference.inputs import Input, find_band_groups
from anysize.io.earlier_outputs import find_earlier_outputs
from anysize.io.ome_zarr import OmeZarrSource
from anysize.io.open import explain_unreadable, is_array_file, is_image, is_tiff, list_files, list_images
from anysize.io.output_record import FRAMES_ENDING, Entry, is_inside
from anysize.io.signature import predicted_from
from anysize.io.video import is_video
from anysize.plan.plan import Plan
from anysize.progress import say
from anysize.tasks.output_files import Series
from anysize.tasks.writer import Writer


def find_inputs(inputs: Sequence[Path], out: Path, plan: Plan) -> dict[str, Input]:
    """Map a unique name to each input. The name is its path relative to the given folder, and is reused below `out`.

    An image whose bands are separate files has their name without the band's mark, such as `a.tif` for `a_B02.tif`.
    With several folders, names start with the folder's name. Earlier outputs are skipped, unless only they were given.
    """
    folders = [given for given in inputs if given.is_dir() and not _is_one_input(given)]
    names: dict[Path, Path] = {}
    seen = set()
    for given in inputs:
        prefix = given.resolve().name if len(folders) > 1 and given in folders else ""
        for image, relative in _expand(given, out):
            if (absolute := os.path.abspath(image)) not in seen:  # noqa: PTH100 (two links to one file are two inputs)
                seen.add(absolute)
                names[image] = prefix / relative
    earlier = find_earlier_outputs(list(names))
    images = {image: name for image, name in names.items() if image not in earlier}
    if not images and not all(given.is_file() for given in inputs):
        raise InputError("contains only predictions that anysize wrote", "Give the images themselves.", inputs[0])
    if images and earlier:
        say(f"Earlier predictions among the inputs are not predicted: {len(earlier):,}, such as {next(iter(earlier))}.")
    images = images or names
    groups = {group.files[0]: group for group in find_band_groups(images, plan)}
    for first, group in groups.items():
        images[first] = Path(*group.path.parts[-len(images[first].parts) :])
        for other in group.files[1:]:
            del images[other]
    if groups:
        example = next(iter(groups.values()))
        say(f"Files are read together as the bands of one image, such as {', '.join(f.name for f in example.files)}.")
    return {name: Input.inspect(path, plan, groups.get(path)) for name, path in _make_distinct(images).items()}


def _is_one_input(path: Path) -> bool:
    return path.is_file() or OmeZarrSource.detect(path, b"")


def _list_inputs(folder: Path) -> list[Path]:
    """List the images and videos below a folder, sorted. NumPy and MATLAB files count only if there is no other."""
    videos = list(filter(is_video, list_files(folder)))
    images = [image for image in list_images(folder) if not (videos and is_array_file(image))]
    return sorted(images + videos, key=lambda path: path.parts)


def _expand(given: Path, out: Path) -> list[tuple[Path, Path]]:
    """Return the images of one file, folder or glob pattern, each with its path relative to that folder."""
    if _is_one_input(given):
        return [(given, Path(given.name or given.resolve().name))]
    if given.is_dir():
        root, images = given, _list_inputs(given)
    else:
        first_wildcard = next((index for index, part in enumerate(given.parts) if glob.has_magic(part)), None)
        if first_wildcard is None:
            raise InputError("does not exist", "Give an image, a folder or a pattern such as 'scans/*.tif'.", given)
        root, images = Path(*given.parts[:first_wildcard]), []
        for match in sorted(map(Path, glob.glob(str(given), recursive=True))):  # noqa: PTH207
            if match.is_dir():
                images += _list_inputs(match)
            elif is_image(match) or is_video(match):
                images.append(match)
    # Skip an output folder that is inside the input folder.
    if root.resolve() in out.resolve().parents:
        images = [image for image in images if out.resolve() not in image.resolve().parents] or images
    if not images:
        unreadable = filter(None, map(explain_unreadable, list_files(given) if given.is_dir() else ()))
        raise next(unreadable, InputError("contains no images", "Give PNG, JPEG, BMP, TIFF or video files.", given))
    return [(image, image.relative_to(root)) for image in images]


def _make_distinct(names: Mapping[Path, Path]) -> dict[str, Path]:
    """Prefix duplicate names with parent folders until they are unique, and return the images by name."""
    names = dict(names)
    for depth in count(2):
        images_by_name = defaultdict(list)
        for image, name in names.items():
            images_by_name[name].append(image)
        clashing = [image for images in images_by_name.values() if len(images) > 1 for image in images]
        if not clashing:
            break
        for image in clashing:
            parts = Path(os.path.abspath(image)).parts  # noqa: PTH100
            drive = parts[0].strip(":/\\") or "root"
            names[image] = Path(*(drive, *parts[1:])[-max(depth, len(names[image].parts)) :])
    return {name.as_posix(): image for image, name in names.items()}


def list_endings(writer: Writer, source: Input) -> list[str]:
    """Return every ending that an input's outputs may get, with the likeliest first."""
    numbered = enumerate(source.series)
    endings = [source.name_series(index) + ending for index, series in numbered for ending in writer.endings(series)]
    return [*endings, FRAMES_ENDING] if source.series[0].video else endings


def choose_stems(inputs: Mapping[str, Input], out: Path, writer: Writer, entries: Iterable[Entry]) -> dict[str, str]:
    """Return, for each input's name, the path relative to `out` to which its outputs' endings are appended.

    It is the name without its extension, unless two inputs would share that or it would replace a file beside the
    inputs. Then it is the whole name, with a number if needed. `entries` have the stems that earlier jobs chose.
    Stems are compared case-insensitively, as on some file systems.
    """
    sources = {file.resolve() for source in inputs.values() for file in source.files}
    folders = {source.path.resolve().parent for source in inputs.values()}
    folders |= {source.path.parent.resolve() for source in inputs.values()}
    endings = {name: list_endings(writer, source) for name, source in inputs.items()}
    plain_stems = {name: PurePosixPath(name).with_suffix("").as_posix() for name in inputs}
    output_counts = Counter(f"{plain_stems[name]}{endings[name][0]}".casefold() for name in inputs)
    recorded: dict[str, str] = {}
    taken = {table.casefold(): "" for table in writer.tables}
    for entry in entries:
        if is_inside(entry.stem):
            recorded[entry.name] = entry.stem
            # An entry also reserves the names that it would get under this job's options.
            possible = [entry.stem + ending for ending in writer.endings(Series(is_picture=not is_tiff(entry.name)))]
            taken |= {path.casefold(): entry.name for path in (*possible, *(file.path for file in entry.files))}

    def is_free(name: str, stem: str) -> bool:
        for ending in endings[name]:
            path = out / f"{stem}{ending}"
            if taken.get(f"{stem}{ending}".casefold(), name) != name:
                return False
            if not path.exists():
                continue
            if path.resolve() in sources:
                return False
            is_beside_inputs = recorded.get(name) != stem and path.parent.resolve() in folders
            if is_beside_inputs and predicted_from(path) != inputs[name].digest:
                return False
        return True

    stems = {}
    for name in inputs:
        preferred = [recorded[name]] if name in recorded else []
        if output_counts[f"{plain_stems[name]}{endings[name][0]}".casefold()] == 1:
            preferred.append(plain_stems[name])
        candidates = chain(preferred, [name], (f"{name}.{number}" for number in count(2)))
        stems[name] = next(stem for stem in candidates if is_free(name, stem))
        taken |= {f"{stems[name]}{ending}".casefold(): name for ending in endings[name]}
    return stems
