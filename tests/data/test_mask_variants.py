"""What mask values mean, on many drawn variants of each case. SEEDS=100 in the environment draws more."""

import os

import cv2
import numpy as np
import pytest
from scipy import ndimage

from anysize.data.open import open_dataset
from anysize.errors import InputError
from anysize.formats.settings import DataSettings
from fixtures_data import opened, values_of
from mask_drawing import enlarge, mosaic, photograph, save, scatter, scene, with_palette, write_pairs

pytestmark = pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "1"))))

PALETTE = np.array([(0, 0, 0), (128, 0, 0), (0, 128, 0), (128, 128, 0), (0, 0, 128), (128, 0, 128)], np.uint8)
SPELLINGS = {"numbers": np.arange(6, dtype=np.uint8), "greys": np.arange(6, dtype=np.uint8) * 50, "colours": PALETTE}


def read_labels(dataset):
    """The class indices of each image that is used, by its number."""
    records = (record for records in dataset.splits.values() for record in records)
    return {int(record.image.stem): dataset.open(record)[1].semantic.read()[:, :, 0] for record in records}


def write_scenes(root, random, truths, masks, **options):
    colours = random.integers(0, 256, (256, 3))
    return write_pairs(root, [photograph(truth, random, colours) for truth in truths], masks, **options)


def draw_scenes(random, classes):
    return [scene(random, classes) for _ in range(random.integers(6, 13))]


def names_file(dataset, name):
    return any(file.endswith(name) for found in dataset.findings if found.level != "note" for file in found.files)


@pytest.mark.parametrize("spelling", [*SPELLINGS, "binary"])
def test_a_figure_is_left_out(tmp_path, seed, spelling):
    random = np.random.default_rng(seed)
    table = SPELLINGS.get(spelling, np.array([0, 255], np.uint8))[: random.integers(2, 5)]
    truths = draw_scenes(random, len(table))
    expected = values_of(opened(write_scenes(tmp_path, random, truths, [table[truth] for truth in truths])))
    side = random.choice([96, 128])
    figure = np.array([255, *random.integers(26, 45, 1), *random.integers(210, 230, 1)], np.uint8)[
        scene(random, 3, side)
    ]
    save(tmp_path / "images/99.png", figure)
    save(tmp_path / "masks/99.png", np.dstack([figure] * 3) if random.integers(2) else figure)
    dataset = opened(tmp_path)
    assert (values_of(dataset), dataset.schema.ignore) == (expected, ())
    assert 99 not in read_labels(dataset) and names_file(dataset, "masks/99.png")


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_file_that_is_off_by_one_adds_no_class(tmp_path, seed, spelling):
    random = np.random.default_rng(seed)
    table = SPELLINGS[spelling][: random.integers(2, 5)]
    truths = draw_scenes(random, len(table))
    masks = [table[truth] for truth in truths]
    masks[2] = masks[2] + 1
    for row, column in random.integers(0, 96, (random.integers(0, 30), 2)):
        masks[2][row, column] += np.uint8(random.integers(1, 3 if spelling == "numbers" else 20))
    dataset = opened(write_scenes(tmp_path, random, truths, masks))
    assert len(values_of(dataset)) == len(table)
    assert any(file.endswith("masks/2.png") for found in dataset.findings for file in found.files)
    labels = read_labels(dataset)
    assert (2 in labels) == (spelling != "numbers")
    assert spelling == "colours" or all((labels[number] == truths[number]).mean() > 0.998 for number in labels)


@pytest.mark.parametrize("spelling", [*SPELLINGS, "binary", "void"])
@pytest.mark.parametrize("shape", ["region", "line", "most of the image"])
def test_a_class_of_one_image_survives(tmp_path, seed, spelling, shape):
    random = np.random.default_rng(seed)
    table = SPELLINGS.get(spelling, SPELLINGS["numbers"])[: random.integers(3 + (spelling == "void"), 6)]
    table = np.array([0, 255, random.integers(2, 200)], np.uint8) if spelling == "binary" else table
    rare = len(table) - 1
    truths = draw_scenes(random, rare)
    if shape == "most of the image":
        truths[1][: 60 if spelling == "binary" else 90, :50] = rare
    else:
        truths[1][(slice(3, 12), slice(3, 14)) if shape == "region" else (0, slice(5, 60))] = rare
    masks = [table[truth] for truth in truths]
    if spelling == "void":
        for mask in masks:
            mask[-4:] = 255
    dataset = opened(write_scenes(tmp_path, random, truths, masks))
    assert len(values_of(dataset)) == len(table) and len(read_labels(dataset)) == len(truths)
    assert dataset.schema.ignore == ((255,) if spelling == "void" else ())


@pytest.mark.parametrize("odd", ["RGB", "reordered palette", "JPEG", "specks", "nodata"])
def test_one_file_that_is_saved_otherwise_is_corrected(tmp_path, seed, odd):
    random = np.random.default_rng(seed)
    classes = int(random.integers(3, 6))
    truths = draw_scenes(random, classes)
    table = SPELLINGS["greys" if odd == "JPEG" else "numbers"]
    has_palette = odd in ("RGB", "reordered palette")
    write_scenes(
        tmp_path, random, truths, [with_palette(truth, PALETTE) if has_palette else table[truth] for truth in truths]
    )
    (tmp_path / "masks/3.png").unlink()
    if odd == "RGB":
        save(tmp_path / "masks/3.png", PALETTE[truths[3]])
    elif odd == "reordered palette":
        save(tmp_path / "masks/3.png", with_palette((truths[3] + 1) % 6, np.roll(PALETTE, 1, axis=0)))
    elif odd == "JPEG":
        save(tmp_path / "masks/3.jpg", table[truths[3]], quality=int(random.integers(50, 96)))
    elif odd == "nodata":
        save(tmp_path / "masks/3.tif", truths[3], extratags=[(42113, "s", 0, "1")])
    else:
        mask = truths[3].copy()
        mask[tuple(random.integers(0, 96, (2, 12)))] = random.integers(classes, 20, 12)
        save(tmp_path / "masks/3.png", mask)
    dataset = opened(tmp_path)
    assert (values_of(dataset), dataset.schema.ignore) == (table[:classes].tolist(), ())
    assert (read_labels(dataset)[3] == truths[3]).mean() > 0.99


def number_by_rows(labels):
    return ndimage.label(labels > 0)[0].astype(labels.dtype)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("numbering", ["any order", "by rows", "running"])
def test_a_few_masks_of_cells_are_objects(tmp_path, seed, dtype, numbering):
    random = np.random.default_rng(seed)
    cells, files = random.integers(7, 16), random.integers(3, 6)
    if numbering == "running":
        cells = 14
    masks = [scatter(random, range(1, cells + 1), 128, dtype=dtype) for _ in range(files)]
    if numbering == "by rows":
        masks = list(map(number_by_rows, masks))
    elif numbering == "running":
        masks = [np.where(mask > 0, mask + number * cells, 0).astype(dtype) for number, mask in enumerate(masks)]
    dataset = opened(write_pairs(tmp_path, [photograph(mask, random) for mask in masks], masks))
    assert (dataset.task, dataset.objects) == ("instance", cells * files)


@pytest.mark.parametrize("numbering", ["consecutive", "with gaps", "random"])
def test_hundreds_of_nuclei_are_objects(tmp_path, seed, numbering):
    random = np.random.default_rng(seed)
    highest = {"consecutive": 0, "with gaps": 480, "random": 60_000}[numbering]
    counts = random.integers(350, 420, random.integers(1, 4))
    ids = [random.permutation(highest or count)[:count] + 1 for count in counts]
    masks = [scatter(random, values, 256, (1, 4), np.uint16) for values in ids]
    write_pairs(tmp_path, [photograph(mask, random) for mask in masks], masks)
    dataset = opened(tmp_path)
    assert (dataset.task, dataset.objects) == ("instance", counts.sum())
    foreground = open_dataset(DataSettings(path=str(tmp_path)), task="semantic")
    assert values_of(foreground) == [0, 1]
    assert all(np.array_equal(labels, masks[number] > 0) for number, labels in read_labels(foreground).items())


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("kind", ["150 classes", "150 classes on a background", "organs", "layers", "coloured parts"])
def test_many_classes_stay_classes(tmp_path, seed, dtype, kind):
    random = np.random.default_rng(seed)
    files, classes = random.integers(4, 20), random.integers(5, 14)
    if kind == "150 classes":
        truths = [mosaic(random, random.choice(150, random.integers(4, 25), replace=False) + 1) for _ in range(files)]
    elif kind == "150 classes on a background":
        truths = [scatter(random, random.choice(150, random.integers(2, 12), replace=False) + 1) for _ in range(files)]
    elif kind == "organs":
        body = scatter(random, range(1, classes + 1), 160, (2, 15))
        truths = [np.roll(body, random.integers(-2, 3, 2), (0, 1)) for _ in range(files)]
    elif kind == "layers":
        tops = np.cumsum(random.integers(2, 9, classes))
        waves = [tops + 3 * np.sin(np.arange(96) / 20 + random.uniform(0, 6))[:, None] + 3 for _ in range(files)]
        truths = [(np.arange(128)[:, None, None] > wave).sum(axis=2) for wave in waves]
    else:
        truths = [scatter(random, range(1, classes + 1), 128) for _ in range(files)]
    write_scenes(tmp_path, random, truths, [truth.astype(dtype) for truth in truths])
    try:
        dataset = opened(tmp_path)
    except InputError as error:
        # Tracked cells are saved in 16 bits and keep their places too.
        assert (kind, dtype) == ("organs", np.uint16) and "data.ids=classes" in error.remedy
        return
    assert (dataset.task, values_of(dataset)) == ("semantic", np.unique(truths).tolist())
    assert all(
        np.array_equal(np.array(values_of(dataset))[labels], truths[n]) for n, labels in read_labels(dataset).items()
    )


@pytest.mark.parametrize("factor", [0.6, 1.5, 2, 4])
def test_false_rims_between_class_numbers_are_removed(tmp_path, seed, factor):
    random = np.random.default_rng(seed)
    table = np.array([[0, 1, 2], [0, 1, 2, 3], [0, 1, 2, 5], [0, 1, 4]][random.integers(4)], np.uint8)
    small = [scene(random, len(table), 120, (9, 14)) for _ in range(4)]
    truths = [enlarge(truth, factor, cv2.INTER_NEAREST_EXACT) for truth in small]
    dataset = opened(write_scenes(tmp_path, random, truths, [enlarge(table[truth], factor) for truth in small]))
    assert values_of(dataset) == table.tolist()
    for number, labels in read_labels(dataset).items():
        is_far_from_one = ~ndimage.binary_dilation(truths[number] == 1, iterations=4)
        assert (labels[is_far_from_one] == 1).sum() <= 8 and (labels == truths[number]).mean() > 0.975


@pytest.mark.parametrize("factor", [0.75, 1.5, 3])
def test_false_rims_between_ids_are_removed(tmp_path, seed, factor):
    random = np.random.default_rng(seed)
    counts = random.integers(8, 45, 4)
    small = [scatter(random, range(1, count + 1), 160, (6, 9), np.uint16) for count in counts]
    truths = [enlarge(mask, factor, cv2.INTER_NEAREST) for mask in small]
    dataset = opened(
        write_pairs(tmp_path, [photograph(mask, random) for mask in truths], [enlarge(mask, factor) for mask in small])
    )
    assert (dataset.task, dataset.objects) == ("instance", counts.sum())
    for record in dataset.splits["train"]:
        boxes = dataset.open(record)[1].objects.boxes
        assert (boxes[:, 2:] - boxes[:, :2]).max() < 24 * factor


@pytest.mark.parametrize("rim", ["wall", "wall of two classes", "outer boundary", "void", "core"])
def test_real_rims_survive(tmp_path, seed, rim):
    random = np.random.default_rng(seed)
    truths, width = [], int(random.integers(1, 4))
    for _ in range(6):
        cells = scene(random, 2 if rim in ("wall", "core") else 3, 128, (9, 14))
        inside = ndimage.binary_erosion(cells, iterations=width)
        if rim == "core":
            # Some cells have no core, and a core may reach the edge of its cell.
            core = np.roll(ndimage.binary_erosion(cells, iterations=5), random.integers(-4, 5, 2), (0, 1))
            truths.append((cells + (core & (cells > 0) & (np.arange(128) > 40))).astype(np.uint8))
        elif rim in ("outer boundary", "void"):
            truths.append(np.where(inside | (cells == 0), cells, 255 if rim == "void" else 3).astype(np.uint8))
        else:
            truths.append(np.where(inside, cells + 1, cells > 0).astype(np.uint8))
    dataset = opened(write_scenes(tmp_path, random, truths, truths))
    values = np.array([*values_of(dataset), 255])
    assert all(np.array_equal(values[labels], truths[number]) for number, labels in read_labels(dataset).items())


@pytest.mark.parametrize(
    "values", [[0, 255], [0, 128, 255], [(0, 0, 0), (255, 0, 0), (0, 255, 0)], [0, 1], [0, 1, 2, 3]]
)
@pytest.mark.parametrize("qualities", [(40, 41), (20, 96)])
def test_jpeg_masks_keep_their_background_or_are_refused(tmp_path, seed, values, qualities):
    random = np.random.default_rng(seed)
    truths = [scene(random, len(values), 160, (14, 25)) for _ in range(5)]
    write_scenes(tmp_path, random, truths, truths, suffix="jpg")
    for number, truth in enumerate(truths):
        save(
            tmp_path / f"masks/{number}.jpg",
            np.array(values, np.uint8)[truth],
            quality=int(random.integers(*qualities)),
        )
    if values[1] == 1:
        with pytest.raises(InputError, match="PNG"):
            opened(tmp_path)
        return
    dataset = opened(tmp_path)
    found = values_of(dataset)
    assert (len(found), found[0]) == (len(values), values[0])
    order = [np.abs(np.subtract(values, value)).reshape(len(values), -1).sum(axis=1).argmin() for value in found]
    assert all(
        (np.array(order)[labels] == truths[number]).mean() > 0.99 for number, labels in read_labels(dataset).items()
    )
