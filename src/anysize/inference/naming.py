"""Finding the inputs of a job, and naming its outputs so that nothing is overwritten."""

import glob
import os
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain, count
from pathlib import Path

from anysize.errors import InputError
from anysize.inference.journal import recorded_outputs
from anysize.io.open import is_image, list_images


def _expand(given: str | Path, out: Path) -> list[tuple[Path, Path]]:
    """One INPUT's images, each with the path that it keeps below the output folder."""
    path = Path(given).expanduser()
    if path.is_file():
        return [(path, Path(path.name))]
    if path.is_dir():
        root, images = path, list_images(path)
    else:
        fixed = next((index for index, part in enumerate(path.parts) if glob.has_magic(part)), None)
        if fixed is None:
            raise InputError("does not exist", "Give an image, a folder or a pattern such as 'scans/*.tif'.", path)
        root, images = Path(*path.parts[:fixed]), []
        for match in sorted(map(Path, glob.glob(str(path), recursive=True))):  # noqa: PTH207
            images += list_images(match) if match.is_dir() else [match] * is_image(match)
    if root.resolve() in out.resolve().parents:
        # What an earlier call wrote below the input folder is not input.
        images = [image for image in images if out.resolve() not in image.resolve().parents] or images
    if not images:
        raise InputError("holds no images", "Give PNG, JPEG, BMP or TIFF files.", path)
    return [(image, image.relative_to(root)) for image in images]


def find_inputs(inputs: Sequence[str | Path], out: Path, *, resume: bool = False) -> dict[Path, Path]:
    """Each image once, with its path below `out`. Of several folders, each keeps its own name too.

    With `resume`, what the job has already written among its inputs is left out.
    """
    folders = [Path(given).expanduser().is_dir() for given in inputs]
    found: dict[str, tuple[Path, Path]] = {}
    for given, is_folder in zip(inputs, folders, strict=True):
        prefix = Path(given).expanduser().resolve().name if is_folder and sum(folders) > 1 else ""
        for image, relative in _expand(given, out):
            found.setdefault(os.path.abspath(image), (image, prefix / relative))  # noqa: PTH100
    ours = recorded_outputs(out, (image for image, _ in found.values())) if resume else set()
    return {image: below for image, below in found.values() if image.resolve() not in ours}


def output_stems(
    inputs: dict[Path, Path],
    out: Path,
    endings: Callable[[Path], list[str]],
    is_users: Callable[[Path], bool],
    *,
    resume: bool = False,
) -> dict[Path, Path]:
    """For each input, the path that its outputs' endings are added to.

    It is the input's stem, unless two inputs would share it or a file of the user's would be replaced. Then it is
    the input's whole name, and a number if need be. Names are compared without case, as some file systems do.
    """
    sources = {image.resolve() for image in inputs}
    folders = {source.parent for source in sources} | {image.parent.resolve() for image in inputs}
    plain = Counter(f"{relative.with_suffix('')}{endings(image)[0]}".casefold() for image, relative in inputs.items())
    taken: set[str] = set()
    ours = recorded_outputs(out, sources) - sources if resume else set()

    def is_free(path: Path) -> bool:
        if str(path).casefold() in taken:
            return False
        if not path.exists() or path.resolve() in ours:
            return True
        return not (path.parent.resolve() in folders or path.resolve() in sources or is_users(path))

    stems = {}
    for image, relative in inputs.items():
        alone = plain[f"{relative.with_suffix('')}{endings(image)[0]}".casefold()] == 1
        names = chain([relative.stem] * alone, [relative.name], (f"{relative.name}.{number}" for number in count(2)))
        candidates = (out / relative.with_name(name) for name in names)
        stems[image] = next(stem for stem in candidates if all(is_free(Path(f"{stem}{end}")) for end in endings(image)))
        taken.update(f"{stems[image]}{ending}".casefold() for ending in endings(image))
    return stems
