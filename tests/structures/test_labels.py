from dataclasses import replace

import numpy as np

from anysize.geometry import Transform, Window
from anysize.methods.peaks import Peaks
from anysize.structures import IGNORE, Labels, Schema
from anysize.structures.keypoints import OUTSIDE, VISIBLE, Keypoints, LabelledObject, PointCategory
from anysize.structures.objects import Objects
from anysize.structures.raster import ArrayRaster
from dots import schema_of
from objects import box, from_masks

SIZE = (20, 400)
NAMES = schema_of("left", "right").keypoints
POINTS = Keypoints.of(
    [
        LabelledObject([0, 1], [(3.5, 3.5), (5.5, 4.5)], [2, 2]),
        LabelledObject([1], [(202.5, 8.5)], [2]),
        LabelledObject([0, 0, 1], [(390.5, 3.5), (391.5, 5.5), (393.5, 3.5)], [2, 2, 2]),
    ],
    NAMES,
    SIZE,
)
COLUMNS = {"track_ids": np.array([7, 8, 9]), "columns": {"weight": np.array([0.5, 1.5, 2.5])}}
MASKS = from_masks([box(SIZE, 2, 2, 4, 5), box(SIZE, 6, 200, 5, 5), box(SIZE, 2, 389, 5, 6)], [0, 1, 2])
TABLES = [
    replace(MASKS, keypoints=POINTS, **COLUMNS),
    replace(Objects.of_keypoints(POINTS, [0, 1, 2]), **COLUMNS),
]


def rows_of(objects):
    points = objects.keypoints
    xs = [points.positions[points.objects == row, 0].tolist() for row in range(len(objects))]
    assert sum(map(len, xs)) == len(points)
    return list(zip(objects.classes, objects.track_ids, objects.columns["weight"], xs, strict=True))


def test_all_columns_are_indexed_cropped_and_warped_together():
    for table in TABLES:
        first, second, third = rows_of(table)
        assert rows_of(table[[2, 0, 2]]) == [third, first, third]
        assert rows_of(table[np.array([False, True, False])]) == [second]
        assert rows_of(table[:0]) == rows_of(table.crop(Window(0, 90, 20, 20))) == []
        assert rows_of(table.crop(Window(0, 190, 20, 20))) == [(1, 8, 1.5, [12.5])]
        mirrored = table.warp(Transform.identity(SIZE).flip().crop(Window(0, 0, 20, 20)))
        assert rows_of(mirrored) == [(2, 9, 2.5, [9.5, 8.5, 6.5])]
        assert mirrored.keypoints.names.tolist() == [1, 1, 0]
        assert mirrored.boxes.tolist() == [[6, 3, 10, 6] if table.masks is None else [5, 2, 11, 7]]


def test_a_table_of_boxes_keeps_what_overlaps_the_crop():
    boxes = replace(MASKS, masks=None)
    window = Window(0, 202, 8, 190)
    for part in (boxes.crop(window), boxes.warp(Transform.identity(SIZE).crop(window))):
        assert (part.classes.tolist(), part.boxes.tolist()) == ([1, 2], [[0, 6, 3, 8], [187, 2, 190, 7]])


def test_nothing_is_labelled_outside_the_labelled_region():
    labels = Labels(ArrayRaster(np.ones(SIZE, np.int16)), TABLES[1], ArrayRaster(box(SIZE, 0, 0, 20, 392)))
    crop = labels.crop(Window(0, 380, 10, 20)).warp(Transform.identity((10, 20)).flip())
    sample = crop.restrict_to(box((10, 20), 0, 0, 8, 20))
    expected = box((10, 20), 0, 8, 8, 12)
    assert (sample.labelled_mask() == expected).all()
    assert (sample.class_indices() == np.where(expected, 1, IGNORE)).all()
    assert sample.keypoints.visibility.tolist() == [VISIBLE, VISIBLE, OUTSIDE]


def test_peaks_become_one_object_or_an_object_each():
    cat, car = (
        PointCategory(id=1, name="cat", keypoints=("ear",)),
        PointCategory(id=2, name="car", keypoints=("a", "b")),
    )
    names = Schema.of_keypoints([cat, car], "b:ear:a").keypoints
    peaks = Peaks(np.array([[1.5, 2.5], [8.5, 4.5], [3.5, 9.5]]), np.arange(3), np.array([0.5, 0.75, 0.5]))
    loose, whole = peaks.to_objects(names, False), peaks.to_objects(names, True)
    assert (loose.classes.tolist(), loose.keypoints.objects.tolist()) == ([1, 0, 1], [0, 1, 2])
    assert (whole.classes.tolist(), whole.boxes.tolist(), whole.scores.tolist()) == ([1], [[1, 2, 9, 10]], [1.75 / 3])
    assert (whole.keypoints.channels.tolist(), whole.keypoints.scores.tolist()) == ([0, 1, 2], [0.5, 0.75, 0.5])
    assert len(peaks[:0].to_objects(names, True)) == 0
