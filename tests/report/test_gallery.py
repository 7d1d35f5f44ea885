"""The report's pictures, charts and gallery, from drawn predictions. The tests that need Chromium skip without it."""

import base64
import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from anysize.drawing.layers import draw_layer
from anysize.drawing.overlays import draw_objects
from anysize.drawing.scenes import FALSE_ALARM_COLOUR, MISS_COLOUR, ErrorBox, Scene
from anysize.geometry import Window
from anysize.methods.peaks import Peaks
from anysize.methods.settings import InstanceSettings
from anysize.metrics.examples import make_collectors, to_labels
from anysize.metrics.instance import InstanceScorer
from anysize.plan.plan import Plan
from anysize.report.cards import list_images
from anysize.report.charts import chart_thresholds, shorten_confusion
from anysize.report.html import write_evaluation_report
from anysize.structures import IGNORE, Labels, Schema
from anysize.structures.keypoints import VISIBLE, Keypoints, LabelledObject
from anysize.structures.masks import CroppedMask
from anysize.structures.raster import ArrayRaster
from browser import CHROMIUM, Browser
from dots import schema_of
from drawn import noise, random_model
from objects import SCHEMA, box, from_masks, prediction, record, scene, view

SIZE = (90, 120)
MARKUP = "</script><img src=x onerror=\"document.title='run'\">'<!--"
NAMED = Schema(classes=[*SCHEMA.classes[:2], {"name": MARKUP, "value": 3}])


def squares(size, *rows, scores=None):
    """Each row is the top, the left and the class of a square of 12 pixels."""
    return from_masks([box(size, top, left, 12, 12) for top, left, _ in rows], [row[2] for row in rows], scores=scores)


def score(pairs, size=SIZE, region=None, share=1.0, ranks=1, calibrate=False):
    """`pairs` has each image's labelled and predicted objects, by name."""
    scorers = [
        InstanceScorer(NAMED, InstanceSettings(), calibrate=calibrate, collectors=make_collectors(NAMED, share))
        for _ in range(ranks)
    ]
    for index, (name, (truth, found)) in enumerate(pairs.items()):
        predicted = prediction(size, view(size, found.crop), schema=NAMED)
        scorers[index % ranks].add(record(name, size, region), predicted, Labels(objects=truth))
    scorers[0].merge([scorer.partial_scores() for scorer in scorers[1:]], list(pairs))
    scores, collectors = scorers[0].result(), scorers[0].partial_scores().collectors
    return replace(scores, collected={key: collector.finish(scores) for key, collector in collectors.items()})


@pytest.fixture(scope="module")
def scores():
    one, two = (10, 10, 0), (60, 80, 1)
    return score(
        {
            "right.png": (squares(SIZE, one, two), squares(SIZE, one, two, scores=[0.9, 0.7])),
            "missed.png": (squares(SIZE, one, two, (40, 40, 1)), squares(SIZE, one, two, scores=[0.9, 0.2])),
            f"{MARKUP}.png": (squares(SIZE, one, two), squares(SIZE, one, (60, 80, 2), scores=[0.9, 0.9])),
            "good\udcff.png": (squares(SIZE), squares(SIZE, scores=[])),
            "flagged.png": (squares(SIZE), squares(SIZE, one, scores=[0.8])),
        }
    )


def write_report(folder, scores):
    plan = random_model(folder).plan.model_dump() | {"task": "instance", "labels": NAMED}
    write_evaluation_report(folder / "report.html", MARKUP, Plan.model_validate(plan), scores, [], [], None)
    return folder / "report.html"


def decode(url):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGBA")).astype(int)


def test_a_layer_over_a_picture_equals_drawing_on_it():
    picture, objects = noise(*SIZE, 3), scene(SIZE, 0)
    layer = draw_layer(SIZE, lambda canvas: draw_objects(canvas, objects, SIZE, SCHEMA))
    blended = Image.alpha_composite(Image.fromarray(picture).convert("RGBA"), Image.fromarray(layer))
    assert np.abs(np.asarray(blended)[:, :, :3] - draw_objects(picture, objects, SIZE, SCHEMA).astype(int)).max() <= 4


def test_a_crop_of_a_large_image_shows_its_mistake_at_full_resolution_and_at_the_final_threshold():
    size, hit = (900, 1500), (300, 400, 0)
    truth, found = (
        squares(size, hit, (500, 1200, 0)),
        squares(size, hit, (700, 600, 0), (330, 400, 0), scores=[0.8, 0.9, 0.1]),
    )
    scores = score({"a.png": (truth, found)}, size, Window(100, 200, 800, 1300), calibrate=True)
    (card,) = list_images(scores, NAMED, "AP").cards
    captions = [crop.caption.replace("\xa0", " ") for crop in card.crops]
    assert captions == ["1. Miss: nut, x 1206, y 506, 144 px", "2. False alarm: nut, x 606, y 706, 144 px, score 0.9"]
    for crop, colour, layer in zip(
        card.crops, (MISS_COLOUR, FALSE_ALARM_COLOUR), ("Labels", "Prediction"), strict=True
    ):
        layers = {name: decode(url) for name, url in crop.layer_urls.items()}
        assert layers["Errors"][80, 80, :3] == pytest.approx(colour, abs=4)
        # The square is the middle quarter of the crop's side.
        assert CroppedMask.tight(layers["Errors"][:, :, 3] > 0).window == (60, 60, 40, 40)
        assert [name for name, pixels in layers.items() if pixels[:, :, 3].any()] == ["Errors", layer]
    assert len(scores.collected["examples"]["a.png"].overview.predicted.objects) == 2


def test_wrong_pixels_are_coloured_by_kind():
    schema = Schema(classes=SCHEMA.classes, background=0)
    truth, predicted = (
        Labels.of_indices(np.array([row]).repeat(9, 0).repeat(9, 1)) for row in ([1, 0, 1, IGNORE, 0], [0, 1, 2, 1, 0])
    )
    shown = Scene.capture(ArrayRaster(noise(9, 45)), truth, predicted, schema, Window(0, 0, 9, 45), 640).view()
    for index, expected in ((None, [0, 1, 2]), (1, [0, 1, 0])):
        centres = draw_layer((9, 45), lambda picture, k=index: shown.draw_errors(picture, [], k))[4, 4::9].astype(int)
        colours = np.array([MISS_COLOUR, FALSE_ALARM_COLOUR, (225, 60, 235)])[expected]
        assert centres[:3, :3] == pytest.approx(colours, abs=4) and not centres[3:, 3].any()


def test_missed_and_false_points_are_drawn_where_they_are():
    schema, region = schema_of("nose", "tail"), Window(100, 200, 50, 80)
    truth = Keypoints.of([LabelledObject([0], np.array([[20.0, 10.0]]), [VISIBLE])], schema.keypoints, region.size)
    peaks = Peaks(np.array([[40.0, 25.0], [60.0, 40.0]]), np.array([0, 1]), np.array([0.1, 0.9]))
    both = (to_labels(points, region, schema) for points in (truth, peaks))
    shown = Scene.capture(ArrayRaster(noise(200, 300)), *both, schema, region, 640).apply_threshold(0.5).view(side=160)
    errors = [ErrorBox(True, (212, 102, 228, 118), 0), ErrorBox(False, (252, 132, 268, 148), 1)]
    draws = shown.draw_labels, shown.draw_prediction, lambda picture: shown.draw_errors(picture, errors)
    labelled, predicted, wrong = (draw_layer((100, 160), draw)[[20, 50, 80], [40, 80, 120]] for draw in draws)
    assert labelled[:, 3].tolist() == [255, 0, 0] and predicted[:, 3].tolist() == [0, 0, 255]
    assert wrong.tolist() == [[*MISS_COLOUR, 255], [0] * 4, [*FALSE_ALARM_COLOUR, 255]]


def test_few_images_are_kept_and_they_are_the_worst_on_any_number_of_ranks():
    size, hit = (30, 60), (2, 2, 0)
    pairs = {f"{k:02}": (squares(size, hit), squares(size, hit, scores=[0.9])) for k in range(30)}
    pairs["17"] = squares(size, hit, (2, 30, 0)), squares(size, hit, scores=[0.9])
    pairs["28"] = squares(size), squares(size, hit, scores=[0.9])
    alone, shared = (score(pairs, size, share=0.1, ranks=ranks).collected["examples"] for ranks in (1, 3))
    assert sorted(alone) == sorted(shared) == ["00", "01", "02", "17", "28"]


def test_the_confusion_matrix_of_objects_pairs_a_miss_with_the_false_alarm_in_its_place(scores):
    assert scores.confusion().tolist() == [[3, 0, 0, 0], [0, 1, 1, 2], [0, 0, 0, 0], [1, 0, 0, 0]]


def test_a_rare_class_stays_in_a_shortened_confusion_matrix():
    matrix = np.full((50, 50), 100) + np.diag(np.full(50, 10**6))
    matrix[7] = matrix[:, 7] = matrix[40] = matrix[:, 40] = 0
    matrix[40, 0] = 3
    names, short = shorten_confusion(matrix, [str(index) for index in range(50)])
    assert "7" not in names and names[-1] == "20 others" and short.sum() == matrix.sum()
    assert short[names.index("40")].sum() == 3


def test_the_curves_and_their_rings_are_where_the_rates_put_them(scores):
    trade_off, objects, images = chart_thresholds(scores.curves(), scores.as_json(), scores.threshold, "object")
    # At 0.5, four of the seven labels are found by six predictions, and one of the two empty images is flagged.
    assert trade_off.rings[0][:2] == pytest.approx((440 * 4 / 7, 200 * (1 - 4 / 6)), abs=0.1)
    assert objects.rings[1] in objects.lines["Recall"]
    assert (220, 100) in [point[:2] for point in images.lines["False-alarm rate"]]


@pytest.fixture(scope="module")
def long_report(scores, tmp_path_factory):
    names = [f"line 2/camera 1/2031-04-07/part_{k:06}.png" for k in range(10_000)]
    per_image = scores.per_image | {name: 60 + k % 4000 / 100 for k, name in enumerate(names)}
    outcomes = scores.outcomes | dict.fromkeys(names, scores.outcomes["missed.png"])
    suspects = [scores.collected["suspects"][0] | {"image": name} for name in names]
    collected = scores.collected | {"suspects": suspects}
    many = replace(scores, per_image=per_image, outcomes=outcomes, resampling=None, collected=collected)
    return write_report(tmp_path_factory.mktemp("long"), many)


def test_ten_thousand_images_add_about_a_megabyte(long_report):
    assert long_report.stat().st_size < 1.3e6


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not CHROMIUM:
        pytest.skip("needs chromium on PATH")
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


def test_in_a_browser_the_gallery_sorts_filters_toggles_and_copies(browser, scores, tmp_path):
    path = write_report(tmp_path, scores)
    browser.open(path)

    def names():
        return [name.removesuffix(".png") for name in browser.read("#gallery article b")]

    assert names() == ["flagged", MARKUP, "missed", "right", "good\udcff"]
    browser.choose("#gallery [name=order]", "Misses, highest first")
    assert names()[:2] == ["missed", MARKUP]
    browser.choose("#gallery [name=order]", "mask AP, lowest first")
    assert names() == [MARKUP, "missed", "right", "flagged", "good\udcff"]
    browser.choose("#gallery [data-menu=Errors]", "false alarms")
    assert names() == [MARKUP, "flagged"]

    browser.run("navigator.clipboard.writeText = async (text) => { window.copied = text }")
    browser.click("#gallery [name=copy]")
    assert browser.run("copied") == f"{MARKUP}.png\nflagged.png"
    browser.choose("#gallery [data-menu='In class']", MARKUP)
    browser.click("#gallery article header button")
    assert names() == [MARKUP] and browser.run("copied") == f"{MARKUP}.png"

    assert set(browser.read("#gallery [data-layer]", "dataset.layer")) == {"Errors"}
    browser.click("#gallery .toggle label:nth-child(2)")
    assert set(browser.read("#gallery [data-layer]", "dataset.layer")) == {"Labels"}
    browser.click("#gallery .stack")
    browser.call("Input.dispatchKeyEvent", type="keyDown", key="3")
    assert browser.read("#gallery .enlarged [data-layer]", "dataset.layer") == ["Prediction"]
    assert browser.read("#gallery .enlarged .stack", "clientWidth")[0] > 900

    assert MARKUP in browser.read("#suspects .note")[0] and browser.run("document.title") == f"{MARKUP} · anysize"
    assert browser.run("[...document.images].every((image) => image.naturalWidth > 0)")
    urls = [event["request"]["url"] for event in browser.list_events("Network.requestWillBeSent")]
    assert [url for url in urls if not url.startswith("data:")] == [path.as_uri()]
    assert not browser.list_events("Runtime.exceptionThrown") and not browser.list_events("Log.entryAdded")


def test_in_a_browser_any_of_ten_thousand_images_can_be_found(browser, long_report):
    browser.open(long_report, width=400)
    shown = len(browser.read("#gallery article"))
    browser.click("#gallery .more")
    assert shown <= 50 and shown < len(browser.read("#gallery article")) <= 100
    assert browser.run("document.documentElement.scrollWidth") <= 400
    browser.click("#gallery [name=search]")
    browser.call("Input.insertText", text="PART_009999")
    assert browser.read("#gallery article span") == [
        "mask AP 79.99 · Misses 2 · False alarms 0 · Labelled 3 · Highest score 0.9"
    ]
