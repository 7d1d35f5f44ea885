"""Groups and the holdout on images that are never written."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rasterio.crs import CRS
from rasterio.warp import transform

from anysize.data.dataset import Record
from anysize.data.groups.footprints import find_footprints
from anysize.data.groups.grouping import group_images
from anysize.data.splits import make_holdout
from anysize.data.statistics import ImageStatistics
from anysize.data.survey import SurveyedImage
from anysize.formats.settings import DataSettings
from anysize.geometry import Window
from anysize.io.source import ImageRef
from anysize.structures.raster import ArrayRaster, Georeference
from fixtures_data import picture

SIZE = (32, 32)


def entry(name, pixels=None, classes=(0, 1), corner=None):
    place = corner and Georeference("map", (1, 0, corner[1], 0, -1, -corner[0]))
    look = ImageStatistics.measure(ArrayRaster(picture(name, SIZE) if pixels is None else pixels, place), 1 << 20)
    anchors = {label: np.array([[16, 16]]) for label in classes}
    return SurveyedImage(Record(name, ImageRef(Path(name)), Path(name), SIZE, Window.of(SIZE), anchors), look)


def split(entries, known=None, **settings):
    sides = make_holdout(entries, None, DataSettings(**settings), known or {})[:2]
    return {item.record.name: side for side, items in zip(("train", "val"), sides, strict=True) for item in items}


def groups_of(entries):
    entries = sorted(entries, key=lambda item: item.record.name)
    groups = group_images(entries, "auto", {0}).groups
    return {frozenset(entries[index].record.name for step in group for index in step) for group in groups}


@pytest.mark.parametrize(
    "pattern",
    [
        "labeled-data/{word}/img{i:03}.png",
        "videos/{word}/{i}.png",
        "{word}/{i}.png",
        "{word}_{y}_{x}_{bottom}_{right}.png",
        "video_{word}_{i}.png",
        "Video{letter}_{i}.png",
        "vid{s}frame{i}.png",
        "Patient {s} ({i}).png",
        "subj{s}z{i}.tif",
        "{word}-slice-{i}.png",
        "{word}_t{i:03}.tif",
        "{word}_tile_{r}_{c}.tif",
        "{word}_x{x}_y{y}.tif",
        "{word}_row{r}_col{c}.tif",
        "{word}_{r}_{c}.tif",
        "P000{s}_{y}_{x}_800_800.png",
        "TCGA_CS_494{s}_19960809/TCGA_CS_494{s}_19960809_{i}.tif",
        "case{s}_day{r}_slice_000{c}_266_266_1.50_1.50.png",
        "patient000{s}_{i}CH_ED.png",
        "000{s}TP_00{i}690.png",
        "GOPR035{s}_frame_00{i}_rgb_anon.png",
        "2021-03-0{s}_12-30-00_frame{i}.jpg",
        "cju{s}x/{i}.jpg",
        "0{s}/t00{i}.tif",
        "benign/{s}_{i}.png",
        "{word}_MOV-{i}_jpg.rf.{i}f{s}.jpg",
        "/mnt/video9/images/seq{s}/{i}.png",
    ],
)
def test_spellings_of_sources(pattern):
    sources = {
        frozenset(
            pattern.format(
                s=s + 1,
                word=word,
                letter="ABC"[s],
                i=i,
                r=i // 3,
                c=i % 3,
                y=i // 3 * 200,
                x=i % 3 * 200,
                bottom=i // 3 * 200 + 512,
                right=i % 3 * 200 + 512,
            )
            for i in range(6)
        )
        for s, word in enumerate(["austin", "vienna", "tyrol"])
    }
    assert groups_of(entry(name) for source in sources for name in source) == sources


@pytest.mark.parametrize(
    "pattern",
    [
        "IMG_2023010{k}_1203{i:02}.jpg",
        "2023-01-0{k} 12.03.{i:02}.jpg",
        "IMG-2023010{k}-WA00{i:02}.jpg",
        "200{k}_0000{i:02}.jpg",
        "2023/0{k}/15/{i}.jpg",
        "batch{k}/{i}.png",
        "class_{k}_{i}.png",
        "ISIC_00000{i}.jpg",
        "benign ({i}).png",
        "COCO_train2014_0000{i}.jpg",
        "patient_{i}.png",
        "cell_aug_{i}.png",
        "image_jpg.rf.{i}.jpg",
        "f{i}a{k}e.png",
    ],
)
def test_names_that_tell_of_no_source(pattern):
    assert len(groups_of(entry(pattern.format(i=i, k=1 + i % 3)) for i in range(30))) == 30


def videos(sizes, seed=0):
    random = np.random.default_rng(seed)
    return [
        entry(
            f"video{video}_frame{frame}.png",
            classes=(0, *np.flatnonzero(random.random(4) < [0, 1, 0.3, 0.05]).tolist()),
        )
        for video, size in enumerate(sizes)
        for frame in range(size)
    ]


@given(st.lists(st.integers(2, 30), min_size=2, max_size=8), st.integers(0, 99), st.sampled_from([0.1, 0.2, 0.4]))
def test_training_keeps_every_class_and_a_fair_share_in_any_order(sizes, seed, share):
    entries = videos(sizes, seed)
    sides = split(entries, val_share=share)
    trained = [item for item in entries if sides[item.record.name] == "train"]
    assert min(0.4, 1 - 2 * share) * len(entries) - 1 <= len(trained) < len(entries)
    assert {k for item in trained for k in item.record.class_locations} == {
        k for item in entries for k in item.record.class_locations
    }
    assert split(entries[::-1], val_share=share) == sides == split(entries, sides, val_share=share)


@pytest.mark.parametrize(
    "sizes, expected", [((50, 50), 50), ((90, 10), 10), ((70, 25, 5), 25), ((200, 2), 42), ((43, 19, 19, 19), 19)]
)
def test_unequal_sources(sizes, expected):
    entries = [entry(f"video{video}_{frame}.png") for video, size in enumerate(sizes) for frame in range(size)]
    assert list(split(entries).values()).count("val") == expected


@given(st.lists(st.integers(4, 9), min_size=4, max_size=9), st.integers(0, 99))
def test_a_run_keeps_its_sides_and_new_frames_join_their_video(sizes, seed):
    first = [entry(f"video{video}_{frame}.png") for video in range(3) for frame in range(3)]
    known = split(first)
    now = [entry(f"video{video}_{frame}.png") for video, size in enumerate(sizes) for frame in range(seed % 2, size)]
    sides = split(now, known)
    assert all(sides[name] == side for name, side in known.items() if name in sides)
    assert len({(name[:6], side) for name, side in sides.items()}) == len(sizes)


@pytest.mark.parametrize("rule", ["auto", "image"])
def test_new_photos_fill_the_share(rule):
    entries = [entry(f"{number}.png") for number in range(100)]
    known = split(entries[:20], group=rule)
    sides = split(entries, known, group=rule)
    assert known.items() <= sides.items() and list(sides.values()).count("val") == 20


@given(st.integers(4, 9), st.integers(1, 5), st.sampled_from([12, 16, 24, 32]))
def test_a_growing_mosaic_never_overlaps_across_the_split(columns, rows, step):
    corners = {f"n{row * 37 + column}.tif": (row * step, column * step) for column in range(12) for row in range(rows)}
    entries = [entry(name, corner=corner) for name, corner in corners.items()]
    known = split(entries[: columns * rows])
    assert split(entries[: columns * rows], known) == known
    for sides in (known, split(entries, known)):
        train, val = (np.array([corners[name] for name in sides if sides[name] == side]) for side in ("train", "val"))
        assert np.abs(train[:, None] - val).max(axis=2).min() >= 32


@given(
    st.lists(st.tuples(*[st.integers(0, 8)] * 2, *[st.integers(1, 5)] * 2), min_size=1, max_size=20), st.floats(0, 3)
)
def test_overlap_agrees_with_all_pairs_on_a_rotated_map(boxes, angle):
    windows, cos, sin = [Window(*box) for box in boxes], np.cos(angle), np.sin(angle)
    places = [
        Georeference("map", (cos, -sin, cos * box.left - sin * box.top, sin, cos, sin * box.left + cos * box.top))
        for box in windows
    ]
    chosen = np.arange(len(boxes)) % 3 == 0
    expected = [
        any(chosen[j] and i != j and one.intersect(other).area > 0 for j, other in enumerate(windows))
        for i, one in enumerate(windows)
    ]
    assert find_footprints(places, [box.size for box in windows]).find_overlapping(chosen).tolist() == expected


def test_tiles_of_two_map_zones_overlap():
    (x,), (y,) = transform("EPSG:32632", "EPSG:32633", [700_000], [5_000_000])
    starts = [(32632, 700_000, 5_000_000), (32633, x + 10, y), (32633, x + 500, y)]
    places = [Georeference(CRS.from_epsg(code).to_wkt(), (1, 0, east, 0, -1, north)) for code, east, north in starts]
    assert np.sort(find_footprints(places, [SIZE] * 3).overlapping).tolist() == [[0, 1]]


def test_the_approximate_search_finds_copies_among_thousands():
    random = np.random.default_rng(0)
    names = random.permutation(2400).reshape(-1, 2).astype(str)
    entries = []
    for pair in names:
        pixels = cv2.resize(random.normal(128, 30, (10, 10)), SIZE)
        entries += [entry(f"{name}.png", pixels + random.normal(0, 1, SIZE)) for name in pair]
    found = groups_of(entries) & {frozenset(f"{name}.png" for name in pair) for pair in names}
    assert len(found) >= 0.99 * len(names)


def test_black_frames_do_not_join_videos():
    black = np.zeros(SIZE, np.uint8)
    assert len(groups_of(entry(f"video{v}_{i}.png", None if i else black) for v in range(3) for i in range(4))) == 3
