"""An image without a label is background, is skipped, or is asked about, by one rule for all formats."""

import pytest

import anysize
from labelling import STORED, check, list_remedies, square, write_squares
from splitting import command, tiny

FORMS = ["masks", "yolo", "coco", "labelme"]
CHOICES = ["data.unlabelled=background", "data.unlabelled=skip"]


def name_images(labelled, missing=0, empty=0, folder="", missing_folder=None):
    missing_folder = folder if missing_folder is None else missing_folder
    images = {f"{folder}{'abcdefghij'[n] * 3}": [square(4 + 5 * n, 3 + 3 * n)] for n in range(labelled)}
    images |= {f"{folder}{'klmnopqrst'[n] * 3}x": [] for n in range(empty)}
    return images | {f"{missing_folder}{'klmnopqrst'[n] * 3}": None for n in range(missing)}


def count_images(data, *settings, task="semantic"):
    return check(data, *settings, task=task)["splits"]


@pytest.mark.parametrize("task", ["semantic", "instance"])
@pytest.mark.parametrize("form", FORMS)
def test_most_labels_missing_is_asked_about_and_both_answers_work(tmp_path, form, task):
    data = write_squares(tmp_path, form, name_images(4, missing=7))
    background, skip = list_remedies(count_images, data, task=task)
    assert [background, skip] == CHOICES
    assert count_images(data, background, task=task) == {"train": 11}
    assert count_images(data, skip, task=task) == {"train": 4}


@pytest.mark.parametrize(("form", "usual"), [("masks", 6), ("yolo", 8), ("coco", 8), ("labelme", 6)])
def test_a_few_missing_labels_follow_the_format_unless_the_user_chooses(tmp_path, form, usual):
    data = write_squares(tmp_path, form, name_images(6, missing=2))
    assert [count_images(data, *chosen)["train"] for chosen in ([], CHOICES[:1], CHOICES[1:])] == [usual, 8, 6]


@pytest.mark.parametrize("form", ["masks", "yolo", "labelme"])
def test_an_empty_label_says_that_nothing_is_there(tmp_path, form):
    data = write_squares(tmp_path, form, name_images(3, empty=6, missing=2))
    assert count_images(data, "data.unlabelled=skip") == {"train": 9}


@pytest.mark.parametrize("form", FORMS)
def test_a_folder_of_good_parts_is_background(tmp_path, form):
    for name in ("good", "OK_images", "no-defect"):
        images = name_images(3, missing=7, folder="scratch/", missing_folder=f"{name}/")
        assert count_images(write_squares(tmp_path / name, form, images)) == {"train": 10}


@pytest.mark.parametrize("form", ["masks", "labelme"])
def test_a_first_word_that_only_good_parts_have_is_background(tmp_path, form):
    images = name_images(3, missing=7, folder="crack_", missing_folder="Good-")
    assert count_images(write_squares(tmp_path / "apart", form, images)) == {"train": 10}
    images = name_images(3, missing=7, folder="normal_")
    assert list_remedies(count_images, write_squares(tmp_path / "shared", form, images)) == CHOICES


@pytest.mark.parametrize("form", ["masks", "coco"])
def test_neither_a_negated_name_nor_that_of_the_data_folder_means_background(tmp_path, form):
    images = name_images(3, missing=7, folder="scratch/", missing_folder="not_ok/")
    assert list_remedies(count_images, write_squares(tmp_path / "good", form, images)) == CHOICES


@pytest.mark.parametrize("form", FORMS)
def test_an_unlabelled_test_folder_is_never_background(tmp_path, form):
    data = write_squares(tmp_path, form, name_images(4, missing=9, folder="train/", missing_folder="test/"))
    assert count_images(data) == count_images(data, "data.unlabelled=background") == {"train": 4}


@pytest.mark.parametrize("form", FORMS)
def test_evaluate_asks_too_and_scores_what_was_chosen(tmp_path, form):
    data = write_squares(tmp_path, form, name_images(2, missing=5))

    def evaluate(*settings):
        return anysize.evaluate(STORED / "instance", data, device="cpu", set=list(settings))

    assert [evaluate(choice).images for choice in list_remedies(evaluate)] == [7, 2]


def test_a_run_that_has_gained_unlabelled_images_resumes_with_the_answer(tmp_path, capsys):
    data = write_squares(tmp_path / "data", "yolo", name_images(5))
    train = ["train", data, "--out", tmp_path / "run", *tiny()]
    assert command(capsys, *train, "--steps", 1)[0] == 0
    write_squares(data, "yolo", name_images(0, missing=9))
    code, _, said = command(capsys, *train, "--steps", 2, "--resume")
    assert (code, "--set data.unlabelled=skip" in said) == (2, True)
    code, _, said = command(capsys, *train, "--steps", 2, "--resume", "--set", "data.unlabelled=skip")
    assert (code, "images were added" in said) == (0, False)
