"""`check` opens with what a user must verify, and then gives the findings by weight."""

import json
import re

import numpy as np
import pytest

from labelling import STORED
from scenes import draw, labelme, mask, photo, save
from splitting import command, page_text

PAIRS = {"images/{}.png": photo, "masks/{}.png": mask}


def print_check(capsys, *arguments):
    code, output, errors = command(capsys, "check", *arguments, "--no-pretrained")
    assert code == 0, errors
    return output


def read_facts(output):
    return dict(re.findall(r"^  (\S.*?)  +(.*)$", output.split("\n\n")[0], re.MULTILINE))


def test_clean_data_has_only_the_opening_lines_and_the_main_settings(tmp_path, capsys):
    output = print_check(capsys, draw(tmp_path, PAIRS))
    facts = read_facts(output)
    assert (facts["Task"], facts["Splits"], facts["Bands"]) == ("semantic", "train 8", "1 band of uint8")
    assert "images/0.png with masks/0.png" in facts["Layout"]
    assert (facts["Empty"], facts["Left out"], facts["Ignored"]) == ("none", "none", "none")
    assert facts["Pixel size"].startswith("unknown")
    assert "2 of its 8 training images are held out" in output
    assert not re.search("Note:|Warning:|Error:", output)
    assert "model.name" in output and "augment.flip" not in output


def test_the_opening_lines_name_a_pair_and_the_source_of_the_pixel_size(tmp_path, capsys):
    draw(tmp_path, {"{}.png": photo, "{}.json": labelme("{}.png")})
    facts = read_facts(print_check(capsys, tmp_path, "--pixel-size", "0.65um"))
    assert facts["Example"] == "the image 0.png has its labels in 0.json"
    assert (facts["Pixel size"], facts["Empty"]) == ("0.65um, from --pixel-size", "none")


def test_findings_come_by_weight_in_the_text_the_json_and_the_report(tmp_path, capsys):
    data = draw(tmp_path / "data", PAIRS, range(12))
    save(data / "masks/0.png", np.zeros_like(mask(0)))
    save(data / "masks/1.png", "not a picture")
    draw(data, {"images/{}.png": photo}, [20])
    draw(data, {"masks/{}.png": mask}, [30, 31])
    output = print_check(capsys, data, "--report", tmp_path / "check.html")
    facts = read_facts(output)
    assert facts["Empty"].startswith("1 of 11 images")
    assert facts["Left out"].startswith("1 image and 1 unusable file")
    findings = json.loads(print_check(capsys, data, "--json"))["findings"][:3]
    assert [(found["level"], len(found["files"])) for found in findings] == [
        ("error", 1),
        ("warning", 2),
        ("warning", 1),
    ]
    page = page_text(tmp_path / "check.html")
    for text in (output, page):
        positions = [text.index(found["message"][-30:]) for found in findings]
        assert positions == sorted(positions)
    assert page.index("Findings") < page.index("Samples with their labels") < page.index("augment.flip")


@pytest.mark.parametrize("arguments", [["check"], ["evaluate", STORED / "semantic"]], ids=["check", "evaluate"])
def test_a_refusal_prints_one_json_object(tmp_path, capsys, arguments):
    code, output, errors = command(capsys, *arguments, draw(tmp_path, {"{}.png": photo}), "--json")
    (finding,) = json.loads(output)["findings"]
    assert (code, finding["level"], finding["files"]) == (2, "error", [str(tmp_path)])
    assert finding["message"] in errors
