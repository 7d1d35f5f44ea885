import numpy as np
import pytest

import annotating
import anysize
from annotating import square, write_coco
from anysize.data.history import image_digests
from anysize.formats.masks import values
from fixtures_data import opened, picture, save, truth, values_of, write_set


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Turns the cache on, and lists the masks that are scanned. Some checks read a bounded sample in every command."""
    monkeypatch.setenv("ANYSIZE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("anysize.io.scan_cache._SETTLED_SECONDS", 0)
    names, real = [], values.count_raw_values

    def count_raw_values(plane, keys, name):
        names.append(name)
        return real(plane, keys, name)

    monkeypatch.setattr(values, "count_raw_values", count_raw_values)
    return names


def test_a_second_survey_scans_nothing_and_gives_the_same(tmp_path, read):
    root = write_set(tmp_path / "data")
    files, first = sorted(root.rglob("*")), opened(root)
    assert read
    read.clear()
    second = opened(root)
    assert not read and sorted(root.rglob("*")) == files
    assert (second.schema, second.splits, second.findings) == (first.schema, first.splits, first.findings)
    assert second.survey.input == first.survey.input
    np.testing.assert_array_equal(second.survey.class_widths, first.survey.class_widths)
    np.testing.assert_equal(second.splits["train"][0].class_locations, first.splits["train"][0].class_locations)


def test_changed_files_and_settings_are_seen(tmp_path, read):
    root = write_set(tmp_path / "data")
    opened(root)
    read.clear()
    save(root / "images" / "1.png", picture(1) // 2)
    assert max(opened(root).survey.input.mean) < 125 and not read
    assert len(opened(root, ignore=2).survey.class_pixels["train"]) == 2
    save(root / "masks" / "3.png", truth(3, 4))
    assert values_of(opened(root)) == [0, 1, 2, 3]


@pytest.mark.parametrize("name", ["cache", "cache/survey.sqlite"])
def test_a_cache_that_cannot_be_used_is_passed_over(tmp_path, read, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("not a database" * 99)
    assert values_of(opened(write_set(tmp_path / "data"))) == [0, 1, 2]


@pytest.mark.parametrize("task", ["instance", "semantic"])
def test_annotated_images_are_not_decoded_or_measured_again(tmp_path, read, monkeypatch, task):
    def surveyed(side):
        write_coco(tmp_path / "data", [{"segmentation": [square(0, 0, side)]}], count=4)
        return annotating.opened(tmp_path / "data", task)

    first = surveyed(10)
    with monkeypatch.context() as patched:
        patched.setattr("anysize.data.survey.open_stored", None)
        patched.setattr("anysize.data.builder.find_mismatched_labels", lambda *_: [])
        patched.setattr("anysize.formats.shapes._fill", None)
        second = annotating.opened(tmp_path / "data", task)
    assert (second.splits, second.findings, second.survey.input) == (first.splits, first.findings, first.survey.input)
    np.testing.assert_equal(second.survey.class_pixels, first.survey.class_pixels)
    assert surveyed(20).survey.class_widths[-1] > 1.2 * first.survey.class_widths[-1]


def test_images_are_identified_alike_after_a_check_that_did_not_identify_them(tmp_path, read, monkeypatch):
    root = write_set(tmp_path / "data")
    assert {record.digest for record in anysize.check(root).dataset.splits["train"]} == {None}
    after_check = image_digests(opened(root).splits["train"])
    monkeypatch.setenv("ANYSIZE_CACHE", "off")
    assert after_check == [record.digest for record in opened(root).splits["train"]]
