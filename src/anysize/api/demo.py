"""The demo: draw an untidy dataset, train, and predict a 20-megapixel image. It works offline."""

from pathlib import Path

import numpy as np
from PIL import Image

from anysize.api.arguments import PathLike, as_path
from anysize.api.demo_scenes import NAMES, PALETTE, draw_scene
from anysize.api.model import Model
from anysize.api.training import train
from anysize.geometry import Size, describe
from anysize.io.atomic import atomic, write_text
from anysize.metrics.base import mean_score
from anysize.metrics.semantic import class_scores, confusion_matrix
from anysize.progress import say
from anysize.training.run import REPORT_FILE, is_free, numbered_folders, require_free

_IMAGE_COUNT = 48
_SUFFIXES = (".jpg", ".png", ".JPG", ".bmp", ".tif")


def _save(image: Image.Image, path: Path) -> None:
    with atomic(path) as temporary:
        if path.suffix.lower() == ".jpg":
            image.save(temporary, quality=92)
        else:
            image.save(temporary)


def _draw_dataset(folder: Path) -> None:
    """Write a dataset with mixed sizes and formats, alpha channels, a missing mask, unrelated files and no splits."""
    rng = np.random.default_rng(0)
    for index in range(_IMAGE_COUNT):
        height, width = rng.integers(280, 700, 2).tolist()
        pixels, labels = draw_scene((height, width), seed=index)
        suffix = _SUFFIXES[index % len(_SUFFIXES)]
        image = Image.fromarray(pixels).convert("RGBA" if suffix == ".png" and index % 2 else "RGB")
        _save(image, folder / "images" / f"flight {index:02}{suffix}")
        mask = Image.fromarray(labels)
        mask.putpalette([channel for colour in PALETTE for channel in colour])
        if index != _IMAGE_COUNT - 1:
            _save(mask, folder / "masks" / f"flight {index:02}_mask.png")
    write_text(folder / "images" / "Thumbs.db", "")
    write_text(folder / "notes.txt", "The last flight has no mask yet.\n")


def demo(out: PathLike | None = None, *, minutes: float = 2.0, size: Size = (3648, 5472)) -> Model:
    """Run the demo into the folder `out`: train for `minutes`, then predict an image of `size`."""
    folder = next(filter(is_free, numbered_folders(Path("anysize-demo")))) if out is None else as_path(out)
    require_free(folder)
    say(f"1/3 Drawing an untidy dataset in {folder / 'data'}")
    _draw_dataset(folder / "data")
    say(f"2/3 Training for {minutes:g} minutes\n")
    model = train(folder / "data", out=folder / "run", minutes=minutes, pretrained=False, set={"data.names": NAMES})
    say(f"\n3/3 Predicting a new image of {describe(size)}")
    pixels, truth = draw_scene(size, seed=_IMAGE_COUNT)
    _save(Image.fromarray(pixels), folder / "large.jpg")
    mask, overlay = model.predict_files(folder / "large.jpg", folder / "predictions", overlay=True)
    with Image.open(mask) as written:
        miou = mean_score(class_scores(confusion_matrix(truth, np.asarray(written), len(NAMES)))["iou"])
    say(f"Its mask scores {miou:.1f} mIoU.\n\nLook at {overlay}\nand at {folder / 'run' / REPORT_FILE}")
    return model
