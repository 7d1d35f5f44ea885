"""An option that a message offers works when it is pasted, and loses no image, band or object."""

import json
import re
import shlex
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

from labelling import outline, square, write_coco, write_labelme, write_picture
from scenes import SIDE, coco, corners, draw, labelme, mask, photo, save
from splitting import command
from tool_files import encode_runs, make_roi, qupath_object, write_rois

OPTION = re.compile(r"""--(?:set|task|axes|bands) (?:"[^"]*"|'[^']*'|[^\s,;)]+(?:,[^\s,;)]+)*)""")
PAIRS = {"images/{}.png": photo, "masks/{}.png": mask}


def three_values(number, third=2):
    pixels = mask(number, 1)
    pixels[-4:] = third
    return pixels


def two_label_sets(root):
    draw(root, {"images/{}.png": photo, "masks/{}_ann.png": mask, "masks/{}_bob.png": lambda n: np.roll(mask(n), 1, 0)})


def two_formats(root):
    draw(root, {"{}.png": photo, "{}.json": labelme("{}.png")})
    save(root / "coco.json", coco({number: f"{number}.png" for number in range(8)}))


def named_classes(root):
    draw(root, {"images/{}.png": photo, "masks/{}.png": three_values})
    save(root / "classes.txt", "soil\nleaf\nstem\n")


def with_255(root):
    draw(root, {"images/{}.png": photo, "masks/{}.png": partial(three_values, third=255)})


def rotated_squares(root):
    draw(root, {"masks/{}.png": mask})
    (root / "images").mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6
    for number in range(8):
        Image.fromarray(photo(number)).save(root / "images" / f"{number}.jpg", exif=exif)


def rotated_squares_with_outlines(root):
    rotated_squares(root)
    for path in (root / "masks").iterdir():
        path.unlink()
    save(root / "labels.json", coco({number: f"images/{number}.jpg" for number in range(8)}))


def varying_alpha(root):
    draw(root, {"images/{}.png": lambda n: np.dstack([photo(n, seed) for seed in range(4)]), "masks/{}.png": mask})


def boxes_with_a_space(root):
    box = {"category_id": 2, "bbox": [40, 30, 10, 10]}
    names = [write_picture(root / f"{n}.png", [square(4 + 3 * n, 5)]).name for n in range(8)]
    entries = {name: [outline(square(4 + 3 * n, 5)), box] for n, name in enumerate(names)}
    write_coco(root / "labels.json", entries, ("part", "price tag"))


def legacy_encoding(root):
    draw(root, {"{}.png": photo})
    content = coco({number: f"{number}.png" for number in range(8)})
    content["categories"][0]["name"] = "pièce cassée"
    (root / "labels.json").write_bytes(json.dumps(content, ensure_ascii=False).encode("cp1252"))


def patients_in_folders(root):
    for number in range(12):
        draw(root / "images" / ("anna", "bert", "carl")[number % 3], {"{}.png": photo}, [number])
        draw(root / "masks" / ("anna", "bert", "carl")[number % 3], {"{}.png": mask}, [number])


def named_rois(root):
    draw(root, {"{}.png": photo})
    for number in range(8):
        rois = [make_roi(corners(number + n), name=name) for n, name in enumerate(["egg", "larva"] * 2)]
        write_rois(root / f"{number}.zip", rois)


def cells_with_nuclei(root):
    def cells(number):
        ring = [*corners(number), corners(number)[0]]
        inner = square(ring[0][0] + 3, ring[0][1] + 3, 6)
        nucleus = {"type": "Polygon", "coordinates": [[*inner, inner[0]]]}
        return {
            "type": "FeatureCollection",
            "features": [qupath_object(ring, "Tumor", "cell", nucleusGeometry=nucleus)],
        }

    draw(root, {"{}.png": photo, "{}.geojson": cells})


def runs_on_noise(root):
    draw(root, {"images/{}.png": partial(photo, contrast=0)})
    rows = [f"{number}.png,{encode_runs(mask(number) > 0)}" for number in range(8)]
    save(root / "train.csv", "\n".join(["ImageId,EncodedPixels", *rows]))


def numbered_from_one(root):
    draw(root, {"images/{}.png": partial(photo, contrast=0)})
    draw(root, {"masks/{}.png": mask}, range(1, 9))


def undeclared_stacks(root):
    files = {"images/{}.tif": photo, "masks/{}.tif": mask}
    draw(
        root, {name: lambda n, make=make: np.stack([make(6 * n + z) for z in range(6)]) for name, make in files.items()}
    )


def object_ids(root):
    draw(
        root,
        {"images/{}.png": lambda n: photo(n) + mask(n + 1, 40), "masks/{}.png": lambda n: mask(n, 1) + mask(n + 1, 2)},
    )


def class_values(root):
    def scatter_squares(number):
        pixels = np.zeros((SIDE, SIDE), np.uint8)
        for place in range(8):
            top, left = 4 + 20 * (place // 4) + number, 2 + 11 * (place % 4)
            pixels[top : top + 7, left : left + 7] = 1 + place % 2
        return pixels

    draw(
        root,
        {"images/{}.png": lambda n: photo(n, contrast=0) + 60 * scatter_squares(n), "masks/{}.png": scatter_squares},
    )


def numbered_labels(root):
    for number in range(8):
        shapes = [(f"cat-{k}", square(2 + 20 * k, 2 + 3 * number)) for k in range(3)]
        write_labelme(write_picture(root / f"{number}.png", [points for _, points in shapes]), shapes)


class Case(NamedTuple):
    """`results` is what `check` must read with each offered option. `fill` is what a user types for placeholders."""

    draw: Callable
    results: dict[str, dict]
    start: str = ""
    fill: tuple[tuple[str, str], ...] = ()


EIGHT = {"images": 8, "channels": 1}
OBJECTS = EIGHT | {"objects": 8}
SEMANTIC = {"--task semantic": {"images": 8}}
GROUPS = ["--set data.group=folder", "--set data.group=none", "--set data.group=anna"]
CASES = [
    Case(
        two_label_sets,
        {
            "--set data.masks=_ann": EIGHT | {"values": [0, 255]},
            "--set data.masks=_bob": EIGHT | {"values": [0, 255]},
            "--set data.parts=true": EIGHT,
        },
    ),
    Case(two_formats, {"--set data.format=coco": OBJECTS} | SEMANTIC),
    Case(named_classes, {"--set data.class_file=none": EIGHT | {"values": [0, 1, 2]}}),
    Case(with_255, {'--set "data.ignore=[]"': EIGHT | {"values": [0, 1, 255]}}),
    Case(
        named_classes,
        {
            '--set "data.classes=[0,1,2]"': EIGHT | {"values": [0, 1, 2]},
            '--set "data.ignore=[2]"': EIGHT | {"values": [0, 1]},
        },
        start="--set data.class_file=none --set data.classes=0,1",
    ),
    Case(rotated_squares, {"--set data.exif=stored": EIGHT}),
    Case(
        rotated_squares_with_outlines,
        {"--set data.exif=upright": OBJECTS, "--set data.exif=stored": OBJECTS} | SEMANTIC,
    ),
    Case(varying_alpha, {"--set data.channels=3": {"images": 8, "channels": 3}}),
    Case(boxes_with_a_space, {'--set "data.ignore=price tag"': {"images": 8, "objects": 8}} | SEMANTIC),
    Case(
        legacy_encoding,
        {"--set data.encoding=cp1252": OBJECTS | {"names": ["pièce cassée"]}} | SEMANTIC,
    ),
    Case(patients_in_folders, {option: {"images": 12} for option in GROUPS}, fill=(("REGEX", "anna"),)),
    Case(named_rois, {"--set data.class_key=name": EIGHT | {"objects": 32, "names": ["egg", "larva"]}} | SEMANTIC),
    Case(cells_with_nuclei, {"--set data.cell_outline=nucleus": OBJECTS} | SEMANTIC),
    Case(runs_on_noise, {"--set data.rle_order=columns": EIGHT, "--set data.rle_order=rows": EIGHT}),
    Case(numbered_from_one, {"--set data.mask_offset=1": EIGHT, "--set data.mask_offset=0": {"images": 7}}),
    Case(
        undeclared_stacks,
        {"--axes ZYX": {"images": 48}, "--axes TYX": {"images": 48}, "--axes CYX": {"images": 8, "channels": 6}},
    ),
    Case(object_ids, {"--set data.ids=classes": EIGHT | {"objects": 16}}, start="--task instance"),
    Case(class_values, {"--set data.ids=objects": EIGHT | {"objects": 16}}, start="--task instance"),
    Case(
        numbered_labels,
        {"--set data.numbered=classes": {"images": 8, "objects": 24, "names": ["cat-0", "cat-1", "cat-2"]}} | SEMANTIC,
    ),
]


@pytest.mark.parametrize("form", ["coco", "labelme"])
def test_the_folder_of_images_that_are_not_found_can_be_named(tmp_path, capsys, form):
    photos, labels = draw(tmp_path / "camera" / "my photos", {"{}.png": photo}), tmp_path / "work" / "new" / "labels"
    if form == "coco":
        save(labels / "labels.json", coco({number: f"{number}.png" for number in range(8)}))
    else:
        draw(labels, {"{}.json": labelme("{}.png")})
    _, refusal = run_check(capsys, labels, "")
    (option,) = OPTION.findall(refusal["findings"][0]["message"])
    assert option == "--set data.images=FOLDER."
    code, result = run_check(capsys, labels, option.replace("FOLDER.", f'"{photos.as_posix()}"'))
    assert (code, result["splits"], result["objects"]) == (0, {"train": 8}, 8)


def run_check(capsys, root, options):
    code, output, _ = command(capsys, "check", root, "--no-pretrained", "--json", *shlex.split(options))
    return code, json.loads(output)


def summarise(result):
    return {
        "images": sum(result["splits"].values()),
        "channels": result["channels"],
        "objects": result["objects"],
        "values": [entry["value"] for entry in result["classes"]],
        "names": [entry["name"] for entry in result["classes"]],
    }


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.draw.__name__)
def test_each_offered_option_works_when_pasted(tmp_path, capsys, case):
    case.draw(tmp_path)
    _, first = run_check(capsys, tmp_path, case.start)
    text = " ".join(finding["message"] for finding in first["findings"])
    for placeholder, value in case.fill:
        text = text.replace(placeholder, value)
    offered = {option.rstrip(".") for option in OPTION.findall(text)}
    if case.draw is not patients_in_folders:
        offered = {option for option in offered if "data.group" not in option}  # Similar drawings form groups.
    assert offered == case.results.keys(), text
    for option, expected in case.results.items():
        code, result = run_check(capsys, tmp_path, f"{case.start} {option}")
        assert code == 0, (option, result)
        assert not [finding for finding in result["findings"] if finding["level"] == "error"], option
        assert {key: summarise(result)[key] for key in expected} == expected, option
