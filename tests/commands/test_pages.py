import os
import re
from html.parser import HTMLParser

import pytest

import anysize
from annotating import square, write_coco
from drawn import TINY, write_discs

MARKUP = "<img src=x onerror=\"document.title='run'\">"


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.sources, self.text = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    data = write_discs(folder / "data")
    name = "a&amp;b" if os.name == "nt" else "<script>a&amp;b"
    for kind in ("images", "annotations"):
        (data / kind / "validation/1000.bmp").rename(data / kind / f"validation/{name}.bmp")
    settings = TINY | {"data.names": ["ground", MARKUP, "bright"]}
    anysize.check(data, model="unet-plain", set=settings, report=folder / "check.html")
    anysize.train(data, model="unet-plain", set=settings, steps=2, out=folder / "run")
    return {"check": (folder / "check.html", 9 + 12, name), "run": (folder / "run/report.html", 3 * 4, name)}


@pytest.mark.parametrize("kind", ["check", "run"])
def test_a_page_is_one_file_in_which_names_stay_text(pages, kind):
    path, pictures, name = pages[kind]
    parsed = Parsed(path.read_text("utf-8"))
    assert MARKUP in parsed.text and f"{name}.bmp" in parsed.text
    sources = [source[:11] for source in parsed.sources if not source.startswith("#")]
    assert len(sources) >= pictures and set(sources) == {"data:image/"}


def test_object_sizes_are_counted_and_a_reading_of_objects_is_saved(tmp_path):
    objects = [{"segmentation": [square(0, 0, side)], "category_id": side} for side in (5, 20)]
    write_coco(tmp_path / "data", objects, [{"id": 5, "name": "nut"}, {"id": 20, "name": "fig"}], count=5)
    for task in ("instance", "semantic"):
        saved = tmp_path / f"{task}.yaml"
        anysize.check(tmp_path / "data", task=task, report=tmp_path / "check.html", save=saved)
        rows = re.findall(r"<td>(\d+ to \d+)</td><td>(\d+)", (tmp_path / "check.html").read_text("utf-8"))
        assert rows == [("4 to 8", "4"), ("8 to 16", "0"), ("16 to 32", "4")]
        saved.write_text(saved.read_text("utf-8").replace("fig", "date"))
        assert anysize.check(saved).classes[-2:] == [{"name": "nut", "value": 5}, {"name": "date", "value": 20}]


def test_a_saved_reading_can_be_edited_and_passed_back(tmp_path):
    data, saved = write_discs(tmp_path / "data"), tmp_path / "reading.yaml"
    first = anysize.check(data, save=saved)
    assert anysize.check(saved).plan.labels == first.plan.labels
    saved.write_text(saved.read_text("utf-8").replace("class 100", "dim").replace("ignore: []", "ignore: [200]"))
    assert anysize.check(saved).classes == [{"name": "background", "value": 0}, {"name": "dim", "value": 100}]
    with pytest.raises(anysize.InputError, match="exists"):
        anysize.check(data, save=saved)
