"""What the values in mask files mean: classes, objects, unlabelled pixels, or noise."""

import json
import re
import shlex

import numpy as np
import pytest
from scipy import io

import anysize
from mask_drawing import enlarge, photograph, save, scatter, scene, with_palette, write_pairs
from splitting import command

TINY = {"model.backbone.widths": [8, 16], "model.head.width": 8, "augment.crop": 32, "train.batch": 4}
PALETTE = np.array([(0, 0, 0), (128, 0, 0), (0, 128, 0)], np.uint8)


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def check(capsys):
    """Runs `check`, and gives its exit code with its JSON, or with its message if it fails."""

    def run(folder, *options):
        code, out, err = command(capsys, "check", folder, "--json", "--no-pretrained", *options)
        return " ".join(err.split()) if code else json.loads(out)

    return run


def write(folder, random, truths, masks=None, **options):
    return write_pairs(folder, [photograph(truth, random) for truth in truths], masks or truths, **options)


def values(result):
    return [entry["value"] for entry in result["classes"]]


def names(result):
    return [entry["name"] for entry in result["classes"]]


def said(result, text):
    return [finding for finding in result["findings"] if text in finding["message"]]


def test_one_figure_is_left_out_and_its_remedy_keeps_it(tmp_path, random, check):
    write(tmp_path, random, [scene(random, 2) * 255 for _ in range(8)])
    figure = np.array([255, 0, 34], np.uint8)[scene(random)]
    save(tmp_path / "images/8.png", photograph(figure, random))
    save(tmp_path / "masks/8.png", figure)
    result = check(tmp_path)
    assert (values(result), result["ignore"]) == ([0, 255], [])
    (finding,) = said(result, "8.png")
    kept = check(tmp_path, *shlex.split(re.search(r'--set ".*"', finding["message"])[0]))
    assert values(kept) == [0, 34, 255] and not said(kept, "Left out")


def test_a_rare_class_does_not_make_the_object_unlabelled(tmp_path, random, check):
    masks = [scene(random, 2) * 255 for _ in range(8)]
    masks[3][:9, :9] = 2
    result = check(write(tmp_path, random, masks))
    assert (values(result), result["ignore"]) == ([0, 2, 255], [])


def test_a_file_that_is_off_by_one_is_corrected(tmp_path, random, check):
    masks = [scene(random) * 100 for _ in range(8)]
    masks[5] += 1
    masks[5][::17, ::23] += 6
    result = check(write(tmp_path, random, masks))
    assert values(result) == [0, 100, 200]
    assert said(result, "101 is read as 100")[0]["files"] == ["masks/5.png"]


def test_one_rgb_file_does_not_turn_palette_indices_into_colours(tmp_path, random, check):
    truths = [scene(random) for _ in range(8)]
    masks = [PALETTE[truths[0]], *(with_palette(truth, PALETTE) for truth in truths[1:])]
    assert values(check(write(tmp_path, random, truths, masks))) == [0, 1, 2]


@pytest.mark.parametrize(("classes", "top", "suffix"), [(3, 1, "tif"), (3, 255, "tif"), (5, 1, "tif"), (2, 1, "npy")])
def test_a_page_for_each_class(tmp_path, random, check, classes, top, suffix):
    truths = [scene(random, classes + 1) for _ in range(4)]
    pages = [np.stack([truth == index + 1 for index in range(classes)]).astype(np.uint8) * top for truth in truths]
    for page in pages:
        page[:2, :8, :8] = top
    masks = pages if suffix == "tif" else [page.transpose(1, 2, 0) > 0 for page in pages]
    options = {"photometric": "minisblack"} if suffix == "tif" else {}
    result = check(write(tmp_path, random, truths, masks, suffix=suffix, **options))
    assert (result["task"], values(result)) == ("semantic", list(range(classes + 1)))


@pytest.mark.parametrize(
    "convert",
    [
        lambda truth: truth.astype(float),
        lambda truth: truth.astype(np.int64)[:, :, None],
        lambda truth: np.eye(3)[truth],
    ],
)
def test_arrays_of_classes(tmp_path, random, check, convert):
    truths = [scene(random) for _ in range(4)]
    assert values(check(write(tmp_path, random, truths, list(map(convert, truths)), suffix="npy"))) == [0, 1, 2]


def test_a_type_map_gives_each_object_its_class(tmp_path, random, check):
    (tmp_path / "masks").mkdir()
    for number in range(3):
        ids = scatter(random, range(1, 7))
        save(tmp_path / f"images/{number}.png", photograph(ids, random))
        types = np.array([0, 1, 1, 3, 3, 3, 4])[ids]
        io.savemat(tmp_path / f"masks/{number}.mat", {"type_map": types * 1.0, "inst_map": ids * 1.0})
    result = check(tmp_path)
    assert (result["task"], result["objects"], values(result)) == ("instance", 18, [1, 3, 4])
    assert values(check(tmp_path, "--task", "semantic")) == [0, 1, 3, 4]


def test_three_masks_of_ten_cells_are_objects_or_foreground(tmp_path, random, check):
    write(tmp_path, random, [scatter(random, range(1, 11)) for _ in range(3)])
    result = check(tmp_path)
    assert (result["task"], result["objects"]) == ("instance", 30)
    saved = tmp_path / "reading.yaml"
    assert names(check(tmp_path, "--task", "semantic", "--save", str(saved))) == ["background", "object"]
    assert values(check(saved)) == [0, 1]


def test_hundreds_of_ids_with_gaps_are_objects(tmp_path, random, check):
    masks = [scatter(random, random.permutation(473)[:400] + 1, 256, (3, 4), np.uint16) for _ in range(3)]
    result = check(write(tmp_path, random, masks))
    assert (result["task"], result["objects"]) == ("instance", 1200)


def test_equal_regions_at_fixed_places_are_asked_about(tmp_path, random, check):
    cells = scatter(random, range(1, 11))
    message = check(write(tmp_path, random, [np.roll(cells, shift, 0) for shift in range(3)]))
    as_objects, as_classes = (
        check(tmp_path, *text.split()) for text in re.findall(r"--task \w+ --set data.ids=\w+", message)
    )
    assert (as_objects["task"], as_objects["objects"]) == ("instance", 30)
    assert values(as_classes) == list(range(11))


@pytest.mark.parametrize("given", ["[background,cat,cat,cat]", "[cat,cat,cat]"])
def test_equal_names_merge(tmp_path, random, check, given):
    write(tmp_path / "data", random, [scene(random, 4) for _ in range(4)])
    saved = tmp_path / "reading.yaml"
    for result in (check(tmp_path / "data", "--set", f"data.names={given}", "--save", str(saved)), check(saved)):
        assert (names(result), values(result)) == (["background", "cat"], [0, 1])


@pytest.mark.parametrize("kind", ["merged", "ids"])
def test_a_model_scores_all_the_values_of_its_class(tmp_path, random, kind):
    masks = [scene(random, 4) if kind == "merged" else scatter(random, range(1, 11)) for _ in range(5)]
    write(tmp_path / "data", random, masks)
    write(tmp_path / "new", random, [np.roll(mask, 40, 1) for mask in masks[:3]])
    settings = TINY | ({"data.names": ["cat"] * 3} if kind == "merged" else {})
    model = anysize.train(
        tmp_path / "data", out=tmp_path / "run", task="semantic", model="unet-plain", steps=2, set=settings
    )
    first = model.evaluate(tmp_path / "new")
    for number, mask in enumerate(masks[:3]):
        save(tmp_path / f"new/masks/{number}.png", np.roll(mask, 40, 1).clip(0, 1))
    assert first["per_class"] == model.evaluate(tmp_path / "new")["per_class"] and len(first["per_class"]) == 2


def test_gdal_category_names(tmp_path, random, check):
    write(tmp_path, random, [np.array([0, 1, 255], np.uint8)[scene(random)] for _ in range(4)], suffix="tif")
    categories = "".join(f"<Category>{name}</Category>" for name in ["soil", "wheat", *[""] * 253, "água"])
    band = f'<PAMRasterBand band="1"><CategoryNames>{categories}</CategoryNames></PAMRasterBand>'
    for path in list(tmp_path.glob("masks/*.tif")):
        path.with_suffix(".tif.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>", encoding="utf-8")
    result = check(tmp_path)
    assert (names(result), result["ignore"]) == (["soil", "wheat", "água"], [])


def test_nnunet_regions_name_the_values(tmp_path, random, check):
    write(tmp_path, random, [scene(random, 4) for _ in range(4)])
    labels = {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "enhancing": [3]}
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": labels, "regions_class_order": [1, 2, 3]}))
    assert names(check(tmp_path)) == list(labels)


def test_a_class_is_ignored_by_its_name(tmp_path, random, check):
    write(tmp_path, random, [scene(random, 4) for _ in range(4)])
    (tmp_path / "classes.txt").write_text("background\ncat\nblur\ndog")
    result = check(tmp_path, "--set", "data.ignore=blur")
    assert (names(result), result["ignore"]) == (["background", "cat", "dog"], [2])
    assert "no class has" in check(tmp_path, "--set", "data.ignore=smudge")


def test_smooth_resizing_adds_no_class_and_its_remedy_keeps_the_rims(tmp_path, random, check):
    write(tmp_path, random, [enlarge(np.array([0, 1, 4], np.uint8)[scene(random)], 4) for _ in range(4)])
    result = check(tmp_path)
    assert values(result) == [0, 1, 4] and said(result, "--set data.snap=false")
    assert values(check(tmp_path, "--set", "data.snap=false")) == [0, 1, 2, 3, 4]


def test_strong_jpeg_keeps_the_background(tmp_path, random, check):
    result = check(write(tmp_path, random, [scene(random, 2) * 255 for _ in range(4)], suffix="jpg", quality=40))
    assert (names(result), values(result)) == (["background", "object"], [0, 255])


def test_an_id_can_be_ignored(tmp_path, random, check):
    write(tmp_path, random, [scatter(random, range(1, 11)) for _ in range(3)])
    assert check(tmp_path, "--task", "instance", "--set", "data.ignore=1")["objects"] == 27
