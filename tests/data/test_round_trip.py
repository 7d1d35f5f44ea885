import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from annotating import records_of, whole_masks
from anysize.data.open import open_dataset
from anysize.errors import InputError
from anysize.formats.settings import DataSettings
from fixtures_data import indexed, opened, picture, save, values_of

LAYOUTS = [
    ("images/{split}/{name}", "masks/{split}/{name}"),
    ("{split}/img/{name}", "{split}/gt/{name}_gt"),
    ("{split}/{name}", "{split}annot/{name}"),
    ("{split}/{name}", "{split}/{name}_mask"),
    ("{split}/image-{name}", "{split}/label-{name}"),
    ("{split}/{name}/img", "{split}/{name}/seg"),
    ("{split}/one/{name}", "{split}/two/{name}"),
    ("leftImg8bit/{split}/city/{name}_leftImg8bit", "gtFine/{split}/city/{name}_gtFine_labelIds"),
    ("{split}/{name}_jpg.rf.9f", "{split}/{name}_jpg.rf.9f_mask"),
    ("JPEGImages/{name}", "SegmentationClass/{name}"),
]
COLOURS = st.tuples(*[st.sampled_from([0, 64, 128, 255])] * 3).filter(lambda colour: len(set(colour)) > 1)


@st.composite
def encodings(draw):
    """Raw values by class, the mask's suffix, and the function that spells a plane of class indices."""
    kind = draw(st.sampled_from(["grey", "three", "deep", "palette", "colours"]))
    elements = {"deep": st.integers(256, 60_000), "palette": COLOURS, "colours": COLOURS}.get(kind, st.integers(0, 254))
    values = draw(st.lists(elements, min_size=2, max_size=6, unique=True))
    suffix = draw(st.sampled_from(["png", "tif"] if kind == "deep" else ["png", "tif", "bmp"]))
    if kind == "palette":
        return list(range(len(values))), suffix, lambda labels: indexed(labels, values)
    table = np.array(values, np.uint16 if kind == "deep" else np.uint8)
    return values, suffix, lambda labels: np.dstack([table[labels]] * 3) if kind == "three" else table[labels]


@settings(max_examples=30)
@given(
    layout=st.sampled_from(LAYOUTS),
    encoding=encodings(),
    names=st.lists(st.from_regex(r"[a-dé]{1,3}[ ._-]?[0-9]{1,3}", fullmatch=True), min_size=3, max_size=6, unique=True),
    splits=st.sampled_from([("train", "val"), ("Training", "Validation"), ("train", "valid")]),
    image_suffix=st.sampled_from(["png", "JPG", "tif"]),
    seed=st.integers(0, 99),
)
def test_a_random_dataset_reads_back_equal(tmp_path_factory, layout, encoding, names, splits, image_suffix, seed):
    root, random = tmp_path_factory.mktemp("set"), np.random.default_rng(seed)
    values, suffix, spell = encoding
    written = {}
    for number, name in enumerate(names):
        cells = random.integers(0, len(values), (random.integers(2, 5), len(values)))
        cells[0] = range(len(values))
        labels = cells.repeat(random.integers(4, 9), 0).repeat(random.integers(4, 9), 1)
        image, mask = (pattern.format(split=splits[number == 0], name=name) for pattern in layout)
        save(root / f"{image}.{image_suffix}", picture(name, labels.shape))
        save(root / f"{mask}.{suffix}", spell(labels))
        if "{split}" not in layout[0]:
            (root / "ImageSets").mkdir(exist_ok=True)
            with (root / f"ImageSets/{splits[number == 0]}.txt").open("a", encoding="utf-8") as listed:
                listed.write(f"{name}\n")
        written["val" if number == 0 else "train", f"{image}.{image_suffix}"] = np.array(values)[labels]
    try:
        dataset = opened(root)
    except InputError as error:
        assert "can hardly be told apart" in error.cause and np.diff(sorted(values)).min() <= 2
        dataset = open_dataset(DataSettings(path=str(root), ids="classes"), task="semantic")
    read = {
        (split, record.name): np.array(values_of(dataset))[dataset.open(record)[1].semantic.read()[:, :, 0]]
        for split, records in dataset.splits.items()
        for record in records
    }
    np.testing.assert_equal(read, written)


@settings(max_examples=12)
@given(
    pattern=st.sampled_from(["masks/{name}/{part}.png", "masks/{name}_mask_{part}.png", "images/{name}-seg{part}.tif"]),
    top=st.sampled_from([1, 255]),
    seed=st.integers(0, 99),
)
def test_a_file_for_each_object_reads_back_equal(tmp_path_factory, pattern, top, seed):
    root, random = tmp_path_factory.mktemp("set"), np.random.default_rng(seed)
    written = {}
    for name in ("a1", "a10", "b 2", "é"):
        ids = random.permutation(12).reshape(3, 4).repeat(random.integers(4, 9), 0).repeat(random.integers(4, 9), 1)
        masks = written[f"images/{name}.png"] = [ids == part for part in range(random.integers(2, 6))]
        save(root / f"images/{name}.png", picture(name, ids.shape))
        for part, mask in enumerate(masks):
            save(root / pattern.format(name=name, part=part), np.uint8(top) * mask)
    dataset = opened(root)
    records = records_of(dataset)
    read = {name: list(whole_masks(dataset.annotations(record), record.size)) for name, record in records.items()}
    np.testing.assert_equal(read, written)
