import numpy as np
import pytest

from anysize.data.open import open_for_evaluation
from anysize.errors import InputError
from anysize.formats.settings import DataSettings
from anysize.structures import ClassInfo, InputSpec, Schema
from fixtures_data import finding, indexed, labels_of, opened, truth, truths, write_set

COLOURS = [(120, 120, 120), (180, 120, 120), (6, 230, 230)]
GREY = InputSpec(mean=(100,), std=(50,))


def imported(classes=3):
    entries = (ClassInfo(name=f"c{index}", value=index, colour=COLOURS[index]) for index in range(classes))
    return Schema(classes=tuple(entries), ignore=(255,))


def for_model(root, schema, split=None, **settings):
    return open_for_evaluation(DataSettings(path=str(root), **settings), schema, GREY, split)


def spelled(root, values, **options):
    return write_set(root, lambda number: np.array(values, np.uint8)[truth(number, len(values))], **options)


@pytest.mark.parametrize(
    "values, classes, settings, indices",
    [
        ([0, 1, 2], 3, {}, [0, 1, 2]),
        ([0, 2, 255], 3, {}, [0, 2, -1]),
        ([0, 255], 3, {}, [0, -1]),
        ([0, 255], 2, {}, [0, 1]),
        ([0, 1, 3], 3, {"reduce_zero_label": True}, [-1, 0, 2]),
        ([1, 2, 3], 3, {}, [0, 1, 2]),
        (COLOURS[::-1], 3, {}, [2, 1, 0]),
        ([0, 100, 200], 3, {}, [0, 1, 2]),
        ([0, 128, 255], 3, {}, [0, 1, 2]),
        ([0, 100, 200], 3, {"classes": [200, 0, 100]}, [1, 2, 0]),
        ([0, 1, 7], 3, {"ignore": 7}, [0, 1, -1]),
    ],
)
def test_an_imported_model_reads_masks_as_they_come(tmp_path, values, classes, settings, indices):
    dataset = for_model(spelled(tmp_path, values), imported(classes), **settings)
    np.testing.assert_array_equal(labels_of(dataset), np.array(indices)[truths(classes=len(values))])
    assert dataset.open(dataset.splits["all"][0])[0].channels == 1


def test_reading_by_rank_is_said(tmp_path):
    assert finding(for_model(spelled(tmp_path, [0, 100, 200]), imported()), "100 as c1")


def test_an_unknown_value_is_named(tmp_path):
    with pytest.raises(InputError, match=r"0\.png.*value 7.*data\.ignore"):
        for_model(spelled(tmp_path, [0, 1, 7]), imported())


def test_the_models_classes_hold_whatever_the_masks_lack_or_how_they_are_saved(tmp_path):
    schema = opened(spelled(tmp_path / "own", [0, 100, 200])).schema
    np.testing.assert_array_equal(
        labels_of(for_model(spelled(tmp_path / "a", [0, 200]), schema)), 2 * truths(classes=2)
    )
    assert (
        labels_of(for_model(spelled(tmp_path / "b", [0, 100, 200], suffix="jpg"), schema)) == truths()
    ).mean() > 0.995
    schema = opened(write_set(tmp_path / "palette", lambda number: indexed(truth(number), COLOURS))).schema
    write_set(tmp_path / "c", lambda number: indexed(2 - truth(number), COLOURS[::-1]))
    np.testing.assert_array_equal(labels_of(for_model(tmp_path / "c", schema)), truths())


@pytest.mark.parametrize("count", [1, 10])
def test_training_data_is_scored_on_what_training_held_out(tmp_path, count):
    trained = opened(write_set(tmp_path, count=count))
    for split in ("val", "validation"):
        assert for_model(tmp_path, trained.schema, split).splits == {"val": trained.splits["val"]}
    assert len(for_model(tmp_path, trained.schema).splits["all"]) == count
    assert len(for_model(tmp_path, trained.schema, "train").splits["train"]) == count


def test_the_default_split_is_val_and_then_test(tmp_path):
    def sizes(split=None):
        return {name: len(own) for name, own in for_model(tmp_path, imported(), split).splits.items()}

    write_set(tmp_path / "train", count=3)
    write_set(tmp_path / "test", count=2)
    assert sizes() == {"test": 2}
    write_set(tmp_path / "valid", count=1)
    assert (sizes(), sizes("all"), sizes("testing")) == ({"val": 1}, {"all": 6}, {"test": 2})
    with pytest.raises(InputError, match="Did you mean 'test'"):
        sizes("tests")


def test_binary_masks_of_two_tools_are_scored_as_they_were_trained_on(tmp_path):
    write_set(tmp_path, lambda number: truth(number, 2) * np.uint8(1 if number else 255))
    np.testing.assert_array_equal(labels_of(for_model(tmp_path, opened(tmp_path).schema)), truths(classes=2))
