import csv
import json
import tracemalloc

import numpy as np
import pytest
import rasterio
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from rasterio.features import rasterize

from anysize.formats.coco_rle import encode_rles
from anysize.formats.id_masks import choose_id_dtype, paint_id_blocks
from anysize.geometry import Window
from anysize.structures import Schema
from anysize.structures.masks import CroppedMask
from anysize.structures.objects import Objects
from anysize.structures.raster import ArrayRaster, Georeference
from anysize.tasks import get_task
from anysize.tasks.instance_result import remove_overlaps
from anysize.tasks.writer import Outputs
from objects import SCHEMA, box, disc, from_masks, full_masks, prediction, view, write_prediction

SIZE = (60, 80)
MASKS = [
    disc(SIZE, 30, 30, 20) & ~disc(SIZE, 30, 30, 6),
    box(SIZE, 2, 60, 4, 6) | box(SIZE, 50, 70, 10, 10),
    box(SIZE, 14, 28, 4, 4),
    box(SIZE, 52, 2, 5, 5),
]
SEEN = from_masks(MASKS, [1, 0, 2, 0], scores=[0.9, 0.8, 0.7, 0.2])
IDS = np.select([MASKS[2], MASKS[0], MASKS[1]], [3, 1, 2])


def write(folder, image, name="a.png", seen=SEEN, schema=SCHEMA, tile=None, **outputs):
    lazy = prediction(image, view(getattr(image, "size", image), seen.crop, tile), schema=schema)
    writer = get_task("instance").writer(schema, Outputs(**outputs))
    written, part = write_prediction(writer, lazy, name, folder / "a")
    return sorted(path.name for path in [*written, *writer.write_tables([part], folder)])


def rows(folder):
    with (folder / "objects.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=7)), st.tuples(*[st.sampled_from([0, 0, 1, 700])] * 4)
)
def test_run_length_codes_equal_pycocotools(mask, margins):
    mask = np.pad(mask, (margins[:2], margins[2:]))
    masks = [mask for mask in (mask, mask[::-1, ::-1], ~mask, mask) if mask.any()]
    for mask, (_, found) in zip(masks, encode_rles(map(CroppedMask.tight, masks), masks[0].shape), strict=True):
        wanted = coco_masks.encode(np.asfortranarray(mask, np.uint8))
        assert found == {"size": wanted["size"], "counts": wanted["counts"].decode()}


def test_the_coco_file_holds_doubtful_objects_too_with_the_datas_own_ids(tmp_path):
    assert write(tmp_path, SIZE, "süd/a.png") == ["objects.csv", "predictions.json", "summary.csv"]
    coco = COCO(str(tmp_path / "predictions.json"))
    assert coco.dataset["images"] == [{"id": 1, "file_name": "süd/a.png", "height": 60, "width": 80}]
    assert {key: entry["name"] for key, entry in coco.cats.items()} == {0: "nut", 7: "bolt", 3: "washer"}
    found = coco.dataset["annotations"]
    assert [(entry["category_id"], entry["score"]) for entry in found] == [(7, 0.9), (0, 0.8), (3, 0.7), (0, 0.2)]
    for entry, mask in zip(found, MASKS, strict=True):
        assert np.array_equal(coco.annToMask(entry), mask)
        assert (entry["bbox"], entry["area"]) == (coco_masks.toBbox(entry["segmentation"]).tolist(), mask.sum())
    assert len(coco.loadRes(found).anns) == 4


def test_the_table_and_the_id_raster_hold_the_confident_objects(tmp_path):
    schema = Schema(classes=[{"name": name, "value": value} for value, name in enumerate(["=1+1", 'Nuß, "big"', "c"])])
    names = write(tmp_path, SIZE, "@a.png", schema=schema, ids=True, overlay=True)
    assert names == ["a.overlay.jpg", "a.png", "objects.csv", "predictions.json", "summary.csv"]
    table = rows(tmp_path)
    assert [(row["id"], row["class"]) for row in table] == [("1", 'Nuß, "big"'), ("2", "'=1+1"), ("3", "c")]
    assert [table[2][key] for key in ("image", "score", "area", "x", "y")] == ["'@a.png", "0.7", "16", "29.5", "15.5"]
    assert np.array_equal(Image.open(tmp_path / "a.png"), IDS)
    assert Image.open(tmp_path / "a.overlay.jpg").size == SIZE[::-1]


def test_an_image_without_objects(tmp_path):
    write(tmp_path, SIZE, seen=SEEN[:0], ids=True, overlay=True)
    assert (len(COCO(str(tmp_path / "predictions.json")).anns), rows(tmp_path)) == (0, [])
    assert not np.asarray(Image.open(tmp_path / "a.png")).any()


def test_a_georeferenced_image_gets_ids_and_outlines_on_the_map(tmp_path):
    crs, transform = rasterio.CRS.from_epsg(32633), rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 4_000_000)
    pixels = np.ones(SIZE, np.uint16)
    pixels[58:, :20] = 0
    image = ArrayRaster(pixels, Georeference(crs.to_wkt(), transform[:6]), nodata=0)
    assert write(tmp_path, image, "a.tif") == ["a.geojson", "a.tif", "objects.csv", "predictions.json", "summary.csv"]
    with rasterio.open(tmp_path / "a.tif") as raster:
        assert (raster.crs, raster.transform, raster.nodata) == (crs, transform, 65535)
        assert np.array_equal(raster.read(1), np.where(pixels, IDS, 65535))
    layer = json.loads((tmp_path / "a.geojson").read_text())
    assert rasterio.CRS.from_user_input(layer["crs"]["properties"]["name"]) == crs
    for number, feature in enumerate(layer["features"], 1):
        assert np.array_equal(rasterize([feature["geometry"]], SIZE, transform=transform), number == IDS)
        assert feature["properties"]["area"] == (number == IDS).sum()
    rings = [np.array(ring) - (500_000, 4_000_000) for ring in layer["features"][0]["geometry"]["coordinates"]]
    assert [ring[:-1, 0] @ ring[1:, 1] > ring[1:, 0] @ ring[:-1, 1] for ring in rings] == [True, False, False]
    assert (rows(tmp_path)[2]["map_x"], rows(tmp_path)[2]["map_y"]) == ("500015.0", "3999992.0")


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_a_large_image_needs_less_memory_than_one_mask_of_its_size(tmp_path):
    size, window = (7000, 7000), Window(1020, 4090, 10, 10)
    seen = Objects.of([CroppedMask(window, np.ones(window.size, bool))], [0], scores=[0.9])
    tracemalloc.start()
    names = write(tmp_path, size, "a.png", seen, tile=(1024, 1024))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size[0] * size[1]
    assert names == ["a.geojson", "a.tif", "objects.csv", "predictions.json", "summary.csv"]
    with rasterio.open(tmp_path / "a.tif") as raster:
        assert raster.read(1, window=((1000, 1100), (4000, 4200))).sum() == 100
    (feature,) = json.loads((tmp_path / "a.geojson").read_text())["features"]
    assert np.min(feature["geometry"]["coordinates"][0], axis=0).tolist() == [4090, 1020]


def test_ids_widen_past_65535():
    count, size = 257 * 256, (257, 256)
    windows = np.column_stack([*np.divmod(np.arange(count), 256), np.ones((count, 2), np.int64)])
    dots = Objects(windows, [np.ones((1, 1), bool)] * count, np.zeros(count, np.int64), np.zeros(count, bool))
    ((_, ids),) = paint_id_blocks(dots, ArrayRaster(np.zeros(size, np.uint8)), choose_id_dtype(count))
    assert np.array_equal(ids.ravel(), np.arange(count) + 1)


def test_the_result_in_memory():
    result = get_task("instance").collect(prediction(SIZE, view(SIZE, SEEN.crop)), scores=False)
    assert (len(result), len(result.candidates), result.names) == (3, 4, ["bolt", "nut", "washer"])
    assert (result.classes.tolist(), result.scores.tolist()) == ([7, 0, 3], [0.9, 0.8, 0.7])
    assert (result.boxes[2].tolist(), result.centres[2].tolist(), result.areas[2]) == (
        [28, 14, 32, 18],
        [29.5, 15.5],
        16,
    )
    assert np.array_equal(result.masks, np.arange(1, 4)[:, None, None] == IDS)
    assert np.array_equal(full_masks(result.candidates, SIZE), MASKS)
    assert np.array_equal(result.ids, IDS)
    overlay = result.overlay()
    assert overlay[IDS > 0].any(axis=1).all()
    assert not overlay[52:57, 2:7].any()
    assert len({tuple(overlay[row, column]) for row, column in [(49, 30), (46, 30), (59, 79), (14, 28)]}) == 4


@given(st.lists(st.tuples(*[st.integers(0, 8)] * 2, *[st.integers(1, 6)] * 2), max_size=8))
def test_each_shared_pixel_goes_to_the_smallest_object(windows):
    masks = [box((14, 14), *window) for window in windows]
    expected = np.full((14, 14), -1)
    for index in sorted(range(len(masks)), key=lambda index: (masks[index].sum(), index), reverse=True):
        expected[masks[index]] = index
    kept, is_visible = remove_overlaps(from_masks(masks, scores=[0.5] * len(masks)))
    assert is_visible.tolist() == [index in expected for index in range(len(masks))]
    assert np.array_equal(full_masks(kept, (14, 14)), np.flatnonzero(is_visible)[:, None, None] == expected)
