"""Training does not need the test split, so losing it is only a warning. Scoring it is refused."""

import pytest

from anysize.data.open import open_for_evaluation
from anysize.errors import InputError
from anysize.formats.settings import DataSettings
from fixtures_data import finding, opened, picture, save, write_set


def with_unreadable_list(root):
    write_set(root, count=6)
    (root / "train.txt").write_text("0\n1\n2\n")
    (root / "val.txt").write_text("3\n")
    (root / "test.txt").symlink_to(root / "gone.txt")
    return {}


def with_stated_split_without_masks(root):
    write_set(root / "a", count=3)
    write_set(root / "b", count=1)
    save(root / "c" / "images" / "9.png", picture(9))
    (root / "c" / "masks").mkdir()
    folders = {"train": "a", "val": "b", "test": "c"}
    return {
        "splits": {split: {"images": f"{name}/images", "masks": f"{name}/masks"} for split, name in folders.items()}
    }


@pytest.mark.parametrize(
    ("write", "cause"), [(with_unreadable_list, "test.txt"), (with_stated_split_without_masks, "has a mask")]
)
def test_a_lost_test_split_does_not_stop_training(tmp_path, write, cause):
    settings = write(tmp_path)
    dataset = opened(tmp_path, **settings)
    assert dataset.found == {"train": 3, "val": 1} and not dataset.test
    warning = finding(dataset, "The test split is not scored")
    assert warning.level == "warning" and cause in warning.message
    with pytest.raises(InputError, match="the test split is lost"):
        open_for_evaluation(DataSettings(path=str(tmp_path), **settings), dataset.schema, dataset.survey.input, "test")
