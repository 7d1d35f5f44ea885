"""Files that name the classes of masks: tables, plain lists, JSON and YAML."""

import csv
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from anysize.data.masks.naming import place_of, words
from anysize.errors import InputError
from anysize.io.text import parse_json, read_text, read_yaml
from anysize.structures.schema import MAX_CLASSES, Colour

MAX_BYTES = 1 << 20
_SUFFIXES = {".txt", ".csv", ".tsv", ".json", ".yaml", ".yml", ".names"}
_SURE_TOPICS = {"class", "classes", "classnames", "labelmap", "categories", "legend", "palette", "colormap"}
_TOPICS = _SURE_TOPICS | {"label", "labels", "names", "category", "codes", "colors", "colours", "color", "colour"}
_TOPICS |= {"objectinfo", "info", "data", "dataset", "meta", "obj"}
_STEM_WORDS = _TOPICS | {"dict", "map", "mapping", "list", "seg", "rgb", "id", "ids", "to", "index", "object", "mask"}
_STEM_WORDS |= {"machine"}
# Column titles and keys, the surest first.
_NAMES = ("name", "names", "classname", "classnames", "labelname", "title", "class", "label", "category", "classes")
_NUMBERS = ("pixelvalue", "value", "pixel", "id", "idx", "index", "classid", "labelid", "classindex", "label", "class")
_COLOURS = ("color", "colour", "rgb", "colorrgb", "hex", "rgbvalues")
_LISTS = ("classes", "names", "labels", "categories", "id2label", "classnames", "labelmap")
_NUMBER = r"[-+]?\d{1,12}(?:\.\d+|,0+)?(?:[eE][-+]?0?\d)?"
_HEX = r"#[0-9a-fA-F]{6}"


class Label(NamedTuple):
    name: str
    number: int | None = None
    colour: Colour | None = None


def find_class_files(files: Iterable[Path]) -> list[Path]:
    """Those whose names promise classes, the plainest and shallowest first."""
    ranked = []
    for path in (path for path in files if path.suffix.lower() in _SUFFIXES):
        said = {word for word in words(path.stem) if not word.isdigit()}
        # One word may be the dataset's own name, but train_classes.csv is about images.
        own = said - _STEM_WORDS
        if said & (_SURE_TOPICS if own else _TOPICS) and len(own) < 2 and not place_of((path.stem,)).split:
            ranked.append((len(own), len(path.parts), "meta" in said, path))
    return [path for *_, path in sorted(ranked)[:16]]


def read_class_file(path: Path) -> list[Label]:
    """The classes in the file's order; none if it is about something else."""
    suffix = path.suffix.lower()
    if suffix in (".yaml", ".yml"):
        labels = _from_tree(read_yaml(path), is_top=True)
    else:
        text = read_text(path, MAX_BYTES)
        labels = _from_tree(parse_json(text, path), is_top=True) if suffix == ".json" else _from_text(text)
    if len(labels) > MAX_CLASSES:
        raise InputError(f"it names {len(labels):,} classes, and the limit is {MAX_CLASSES}", "Shorten it.", path)
    return [label._replace(name=unicodedata.normalize("NFC", label.name).replace("\u00a0", " ")) for label in labels]


def promises_classes(path: Path) -> bool:
    return not _SURE_TOPICS.isdisjoint(words(path.stem))


def _title(text: object) -> str:
    return re.sub(r"[\W_]", "", str(text).casefold())


def _number(value: Any) -> int | None:
    text = str(value).strip() if isinstance(value, str | int | float) else ""
    text = text.replace("\u2212", "-")
    number = float(text.replace(",", ".")) if re.fullmatch(_NUMBER, text) else 0.5
    return int(number) if number.is_integer() else None


def _colour(value: Any) -> Colour | None:
    if isinstance(value, str) and re.fullmatch(r"#?[0-9a-fA-F]{6}", value.strip()):
        value = list(bytes.fromhex(value.strip()[-6:]))
    parts = re.findall(r"\d[\d.eE+]*", value) if isinstance(value, str) else value if isinstance(value, list) else []
    levels = [level for level in map(_number, parts[:4]) if level is not None and 0 <= level <= 255]
    return (levels[0], levels[1], levels[2]) if len(levels) == len(parts) >= 3 else None


def _from_fields(record: dict[Any, Any], name: str | None = None, number: int | None = None) -> Label | None:
    """A class from a table's row or a JSON object; `name` or `number` is the key that it was listed under."""
    fields = {_title(key): value for key, value in record.items()}
    texts = [own.strip() for key in _NAMES if isinstance(own := fields.get(key), str) and own.strip()]
    name = next((text for text in texts if _number(text) is None), name or next(iter(texts), None))
    numbers = (_number(fields.get(key)) for key in _NUMBERS)
    bands = [fields.get(band[0], fields.get(band)) for band in ("red", "green", "blue")]
    colour = next(filter(None, map(_colour, [bands, *(fields.get(key) for key in _COLOURS)])), None)
    return Label(name, next((own for own in numbers if own is not None), number), colour) if name else None


def _from_tree(tree: Any, is_top: bool) -> list[Label]:
    if isinstance(tree, dict) and is_top:
        fields = {_title(key): value for key, value in tree.items()}
        if inner := [fields[key] for key in _LISTS if isinstance(fields.get(key), list | dict)]:
            return _from_tree(inner[0], is_top=False)
    if isinstance(tree, list):
        labels = [
            _from_fields(own) if isinstance(own, dict) else Label(own) if isinstance(own, str) else None for own in tree
        ]
    else:
        labels = [_from_item(key, value) for key, value in tree.items()] if isinstance(tree, dict) else []
    return [label for label in labels if label] if all(labels) else []


def _from_item(key: str, value: Any) -> Label | None:
    number = _number(key)
    if isinstance(value, dict):
        return _from_fields(value, key, number)
    if isinstance(value, str) and (number is not None or _colour(key)):
        return Label(value, number, None if number is not None else _colour(key))
    label = Label(key, _number(value), None if _number(value) is not None else _colour(value))
    return label if label.number is not None or label.colour else None


def _from_text(text: str) -> list[Label]:
    text = re.sub(r"[\0\u200b]", "", text)
    lines = [line.strip(" \u00a0\ufeff") for line in text.split("\n") if line.strip(' \t,;|"\u00a0')]
    lines = [line for line in lines if not re.match(r"#(?![0-9a-fA-F]{6}\b)|sep=.$|```|(?i:total)\W+\d", line)]
    # A spreadsheet may have a title above the header.
    for start, line in enumerate(lines[:5]):
        for separator in "\t;,| ":
            titles = [_title(cell) for cell in line.split(separator)]
            known = set(titles) & {*_NAMES, *_NUMBERS, *_COLOURS, "r", "red"}
            if len(known) > 1 and known & set(_NAMES):
                return _from_table(lines[start:], separator)
    labels = [_from_line(line, numbered_names=False) for line in lines]
    # "car 3" gives a value only if every line does so, and the names differ without it.
    if any(label.number is None for label in labels) or len({label.name for label in labels}) < len(labels):
        labels = [_from_line(line, numbered_names=True) for line in lines]
    if labels and labels[0] == Label(labels[0].name) and _title(labels[0].name) in _NAMES:
        labels = labels[1:]
    # A title above coloured classes is not one of them.
    if len(labels) > 2 and labels[0] == Label(labels[0].name) and all(label.colour for label in labels[1:]):
        labels = labels[1:]
    return labels if all(label.name for label in labels) else []


def _from_table(lines: Sequence[str], separator: str) -> list[Label]:
    try:
        header, *rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    except csv.Error:
        return []
    labels = [_from_fields(dict(zip(header, row, strict=False))) for row in rows if row != header]
    # Remarks and totals below a table have neither a number nor a colour.
    placed = [label for label in labels if label and (label.number is not None or label.colour)]
    return placed or [label for label in labels if label]


def _from_line(line: str, numbered_names: bool) -> Label:
    """A name with a number, a colour, both or neither, on either side of it: `0 0 0 Void`, `sky:70,130,180::`."""
    if match := re.fullmatch(r"([^:]+):\s*(\d+\s*,\s*\d+\s*,\s*\d+)?\s*:[^:]*:[^:]*", line):
        return Label(match[1].strip(), None, _colour(match[2]))
    tokens = list(re.finditer(r"[^\s,;:=|()\[\]\"']+", line))
    named = [token for token in tokens if _number(token[0].rstrip(".")) is None and not re.fullmatch(_HEX, token[0])]
    if not named:
        return Label("")
    start, end = named[0].start(), named[-1].end()
    after = [token for token in tokens if token.start() >= end]
    before = [token[0].rstrip(".") for token in tokens if token.end() <= start]
    if numbered_names and sum(token[0][0] != "#" for token in after) % 3 and line[end : after[0].start()] == " ":
        end = after.pop(0).end()
    rest = before + [token[0] for token in after]
    numbers = [token for token in rest if not token.startswith("#")]
    colour = next((_colour(token) for token in rest if token.startswith("#")), None)
    if colour is None and len(numbers) in (3, 4):
        first = len(before) == 3
        colour, numbers = _colour(numbers[:3] if first else numbers[-3:]), numbers[3:] if first else numbers[:-3]
    name = line[start:end].partition("\t")[0]
    return Label(
        name + ")" * (name.count("(") > name.count(")")), _number(numbers[0]) if len(numbers) == 1 else None, colour
    )
