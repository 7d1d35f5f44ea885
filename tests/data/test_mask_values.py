import cv2
import numpy as np
import pytest
from PIL import Image

from anysize.errors import InputError
from anysize.geometry import Window
from fixtures_data import SIZE, finding, indexed, labels_of, opened, picture, truth, truths, values_of, write_set

COLOURS = np.array([(0, 0, 0), (0, 128, 0), (200, 30, 30)], np.uint8)
AS_TUPLES = [tuple(colour) for colour in COLOURS.tolist()]
GREYS = np.array([0, 100, 200], np.uint8)


def spelled(values, dtype=np.uint8):
    return lambda number: np.array(values, dtype)[truth(number, len(values))]


def with_alpha(pixels, alpha):
    return np.dstack([pixels, np.broadcast_to(alpha, SIZE)]).astype(np.uint8)


@pytest.mark.parametrize(
    "mask, suffix, values",
    [
        (spelled([0, 255]), "png", [0, 255]),
        (spelled([0, 1]), "png", [0, 1]),
        (spelled([1, 4, 9]), "png", [1, 4, 9]),
        (spelled(GREYS), "bmp", [0, 100, 200]),
        (spelled([0, 128, 255]), "png", [0, 128, 255]),
        (spelled([0, 255, 1000], np.uint16), "png", [0, 255, 1000]),
        (spelled([0, 65535], np.uint16), "png", [0, 65535]),
        (spelled([0, 1, 70000], np.int32), "tif", [0, 1, 70000]),
        (spelled([0, 1, 2], np.float32), "tif", [0, 1, 2]),
        (spelled([0, 1], bool), "png", [0, 255]),
        (spelled([0, 1], bool), "tif", [0, 255]),
        (spelled([(0, 0, 0), (1, 1, 1), (2, 2, 2)]), "png", [0, 1, 2]),
        (spelled([(0, 255), (1, 255), (2, 255)]), "png", [0, 1, 2]),
        (spelled([(0, 0, 0, 0), (0, 0, 0, 255)]), "png", [0, 255]),
        (spelled([(255, 255, 255, 0), (255, 255, 255, 255)]), "png", [0, 255]),
        (spelled(COLOURS), "png", AS_TUPLES),
        (lambda number: with_alpha(COLOURS[truth(number)], 255), "png", AS_TUPLES),
        (lambda number: indexed(truth(number), COLOURS), "png", [0, 1, 2]),
        (lambda number: indexed((truth(number) + number) % 3, np.roll(COLOURS, number, 0)), "png", AS_TUPLES),
        (lambda number: indexed(truth(number), COLOURS) if number else COLOURS[truth(0)], "png", [0, 1, 2]),
        (lambda number: spelled([0, 255 if number else 1])(number), "png", [0, 255]),
    ],
)
def test_every_spelling_gives_the_same_labels(tmp_path, mask, suffix, values):
    dataset = opened(write_set(tmp_path, mask, suffix=suffix))
    assert (values_of(dataset), dataset.schema.ignore) == (values, ())
    np.testing.assert_array_equal(labels_of(dataset), truths(classes=len(values)))


def test_names_background_and_palette_colours(tmp_path):
    schema = opened(write_set(tmp_path / "a", spelled([0, 255]))).schema
    assert (schema.names, schema.background) == (["background", "object"], 0)
    schema = opened(write_set(tmp_path / "b", spelled([3, 0, 5]))).schema
    assert (schema.names, schema.background) == (["class 0", "class 3", "class 5"], None)
    assert opened(tmp_path / "b", names="cat, Background, dog").schema.background == 1
    schema = opened(write_set(tmp_path / "c", lambda number: indexed(truth(number), COLOURS))).schema
    assert (schema.encoding, schema.colours().tolist()) == ("palette", COLOURS.tolist())


@pytest.mark.parametrize(
    "mask, settings, ignore",
    [
        (spelled([0, 1, 255]), {}, 255),
        (spelled([0, 1, -1], np.int16), {}, -1),
        (spelled([0, 1, 11]), {"ignore": 11}, 11),
        (spelled([0, 1, 11]), {"ignore": "11"}, 11),
        (spelled([1, 2, 0]), {"reduce_zero_label": True}, 0),
        (spelled(COLOURS), {"ignore": [200, 30, 30]}, (200, 30, 30)),
        (spelled(COLOURS), {"ignore": [[200, 30, 30]]}, (200, 30, 30)),
        (spelled(COLOURS), {"ignore": "#c81e1e"}, (200, 30, 30)),
    ],
)
def test_unlabelled_values_are_ignored_and_said_so(tmp_path, mask, settings, ignore):
    dataset = opened(write_set(tmp_path, mask, suffix="tif"), **settings)
    assert dataset.schema.ignore == (ignore,) and finding(dataset, "ignored")
    np.testing.assert_array_equal(labels_of(dataset), np.array([0, 1, -1])[truths()])


def test_settings_override_the_classes(tmp_path):
    write_set(tmp_path, spelled([0, 1, 255]))
    assert values_of(opened(tmp_path, ignore=[])) == [0, 1, 255]
    dataset = opened(tmp_path, classes=[1, 7, 0], names=["a", "b", "c"])
    np.testing.assert_array_equal(labels_of(dataset), np.array([2, 0, -1])[truths()])
    assert "b (7)" in finding(dataset, "occur in no split").message
    assert opened(tmp_path, classes=[0, 255, 1], names="a,b,c", ignore=255).schema.names == ["a", "c"]
    assert values_of(opened(tmp_path, names=["a", "b", "c", "d"])) == [0, 1, 2, 3]
    with pytest.raises(InputError, match=r"0\.png.*value 1.*data\.ignore"):
        opened(tmp_path, classes=[0, 2])
    with pytest.raises(InputError, match="1 name, but the classes are 3"):
        opened(tmp_path, names=["a"], ignore=[])
    assert opened(tmp_path, names=["a"]).schema.names == ["background", "a"]


def test_nan_and_a_mask_with_nothing_labelled(tmp_path):
    write_set(tmp_path, lambda number: spelled([0, 1, np.nan] if number else [np.nan] * 3, "f4")(number), suffix="tif")
    dataset = opened(tmp_path)
    np.testing.assert_array_equal(labels_of(dataset)[1:], np.array([0, 1, -1])[truths()[1:]])
    assert finding(dataset, "No pixel is labelled").files == ("images/0.png",)


LARGE = (120, 160)


def touching(number):
    """Discs of two classes that touch, and in one mask a small square of a third."""
    labels = truth(number, size=LARGE)
    labels[50:70, 60:100] = 2
    labels[4:10, 4:10] = 3 * (number == 1)
    return labels


def resized(method, factor):
    def damage(pixels):
        return cv2.resize(cv2.resize(pixels, None, fx=factor, fy=factor, interpolation=method), LARGE[::-1])

    return damage


@pytest.mark.parametrize("values", [[0, 80, 160, 240], [(0, 0, 0), (0, 0, 255), (0, 200, 0), (255, 255, 0)]])
@pytest.mark.parametrize(
    "damage, suffix, quality",
    [
        (resized(cv2.INTER_LINEAR, 2), "png", None),
        (resized(cv2.INTER_CUBIC, 1.5), "png", None),
        (resized(cv2.INTER_AREA, 0.8), "png", None),
        (lambda pixels: cv2.GaussianBlur(pixels, (3, 3), 0), "png", None),
        (lambda pixels: cv2.imdecode(cv2.imencode(".jpg", pixels)[1], -1), "png", None),
        (np.asarray, "jpg", 95),
        (np.asarray, "jpg", 75),
    ],
)
def test_smeared_masks_are_snapped_and_a_small_class_survives(tmp_path, values, damage, suffix, quality):
    table = np.array(values, np.uint8)
    options = {"quality": quality} if quality else {}
    write_set(tmp_path, lambda n: damage(table[touching(n)]), lambda n: picture(n, LARGE), suffix, **options)
    dataset = opened(tmp_path)
    found = np.array(values_of(dataset), int)
    assert len(found) == 4 and "%" in finding(dataset, "stray").message
    order = [np.abs(table.astype(int) - value).reshape(4, -1).sum(axis=1).argmin() for value in found]
    labels, expected = np.array(order)[labels_of(dataset)], np.stack([touching(number) for number in range(5)])
    assert np.abs(found - table[order]).reshape(4, -1).max(axis=1)[np.array(order) < 3].max() <= 2
    assert (labels == expected).mean() > 0.995
    assert (labels[expected == 3] == 3).mean() > 0.6


def test_snapping_does_not_depend_on_the_window(tmp_path, monkeypatch):
    whole = labels_of(opened(write_set(tmp_path, spelled(GREYS), suffix="jpg")))
    monkeypatch.setattr("anysize.io.views.WHOLE_BYTES", 0)
    dataset = opened(tmp_path)
    record, window = dataset.splits["train"][0], Window(20, 25, 19, 30)
    labels = dataset.open(record)[1].semantic.read(window)[:, :, 0]
    np.testing.assert_array_equal(labels, whole[int(record.image.stem)][window.slices])


@pytest.mark.parametrize("values", [[0, 1, 2], [0, 128, 255], [(0, 0, 0), (0, 0, 255), (255, 0, 0)]])
@pytest.mark.parametrize("shape", ["line", "speck", "ring"])
def test_thin_classes_are_not_strays(tmp_path, values, shape):
    def drawn(number):
        labels = truth(number, 2) * 2
        if shape == "ring":
            labels[cv2.dilate(labels, np.ones((3, 3))) != labels] = 1
        elif number == 0:
            labels[np.s_[2, 5:30] if shape == "line" else np.s_[2:4, 2:4]] = 1
        return labels

    dataset = opened(write_set(tmp_path, lambda number: np.array(values, np.uint8)[drawn(number)]))
    np.testing.assert_array_equal(labels_of(dataset), [drawn(number) for number in range(5)])


def test_a_few_stray_colours_join_what_is_around_them(tmp_path):
    def mask(number):
        pixels = COLOURS[truth(number)]
        pixels[1, 1 + number] = (190, 40, 40 + number)
        pixels[tuple(np.argwhere(truth(number) == 1)[0])] = (3, 110, 2)
        return pixels

    dataset = opened(write_set(tmp_path, mask))
    np.testing.assert_array_equal(labels_of(dataset), truths())
    assert len(values_of(opened(tmp_path, snap=False))) == 9


@pytest.mark.parametrize(
    "mask, suffix, cause",
    [
        (lambda number: picture(number + 9), "png", "stand out"),
        (lambda number: Image.fromarray(truth(number)), "jpg", "PNG"),
        (spelled([0, 0.5, 1], np.float32), "tif", "fractions"),
        (spelled([0, 0]), "png", "only 0"),
    ],
)
def test_what_cannot_be_recovered_is_refused(tmp_path, mask, suffix, cause):
    with pytest.raises(InputError, match=cause):
        opened(write_set(tmp_path, mask, suffix=suffix))


@pytest.mark.parametrize(
    ("usual", "rare"),
    [
        ([0, 255, 255], [0, 254, 254]),
        ([0, 255, 255], [0, 65535, 65535]),
        ([(0, 0, 255), (255, 0, 0), (255, 255, 0)], [(0, 0, 255), (255, 0, 0), (252, 255, 0)]),
    ],
)
def test_a_value_that_one_file_spells_a_little_otherwise_is_no_class(tmp_path, usual, rare):
    def mask(number):
        values = np.array(rare if number == 2 else usual)
        return values.astype(np.min_scalar_type(values.max()))[truth(number)]

    dataset = opened(write_set(tmp_path, mask))
    assert values_of(dataset) == list(dict.fromkeys(usual))
    np.testing.assert_equal(labels_of(dataset), truths().clip(0, len(set(usual)) - 1))
    assert finding(dataset, "is read as").files == ("masks/2.png",)
