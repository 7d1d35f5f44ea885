"""Finding and parsing the files that name the classes of masks: tables, plain lists, JSON and YAML."""

import csv
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from anysize.errors import InputError
from anysize.formats.masks.names import parse_folders, split_words
from anysize.io.open import IMAGE_SUFFIXES
from anysize.io.text import parse_json, read_text, read_yaml
from anysize.structures.schema import MAX_CLASSES, Colour

_MAX_BYTES = 1 << 20
_SUFFIXES = {".txt", ".csv", ".tsv", ".json", ".yaml", ".yml", ".names"}

# The words in the name of a class file: those that prove it to be one, those that suggest it, and all that may occur.
_STRONG_WORDS = {"class", "classes", "classnames", "labelmap", "categories", "legend", "palette", "colormap"}
_WEAK_WORDS = {"label", "labels", "names", "category", "codes", "colors", "colours", "color", "colour"}
_WEAK_WORDS |= {"objectinfo", "info", "data", "dataset", "meta", "obj"}
_KNOWN_WORDS = _STRONG_WORDS | _WEAK_WORDS | {"dict", "map", "mapping", "list", "seg", "rgb", "id", "ids", "to"}
_KNOWN_WORDS |= {"index", "object", "mask", "machine"}

# Column titles and JSON keys, the most reliable first.
_NAMES = ("name", "names", "classname", "classnames", "labelname", "title", "class", "label", "category", "classes")
_NUMBERS = ("pixelvalue", "value", "pixel", "id", "idx", "index", "classid", "labelid", "classindex", "label", "class")
_COLOURS = ("color", "colour", "rgb", "colorrgb", "hex", "rgbvalues")
_LISTS = ("classes", "names", "labels", "categories", "id2label", "classnames", "labelmap")

_NUMBER_PATTERN = r"[-+]?\d{1,12}(?:\.\d+|,0+)?(?:[eE][-+]?0?\d)?"
_HEX_PATTERN = r"#[0-9a-fA-F]{6}"


class ClassEntry(NamedTuple):
    """One class as a class file describes it."""

    name: str
    number: int | None = None
    colour: Colour | None = None


def find_class_files(files: Iterable[Path]) -> list[Path]:
    """Return the files whose names suggest that they list classes, the likeliest first."""
    ranked = []
    for path in files:
        # train_classes.csv lists images, not classes.
        if path.suffix.lower() not in _SUFFIXES or parse_folders((path.stem,)).split:
            continue
        words = {word for word in split_words(path.stem) if not word.isdigit()}
        # One unknown word is allowed beside a strong one, since it may be the name of the dataset.
        unknown = len(words - _KNOWN_WORDS)
        if (words & _STRONG_WORDS and unknown <= 1) or (words & _WEAK_WORDS and unknown == 0):
            ranked.append((unknown, len(path.parts), "meta" in words, path))
    return [path for *_, path in sorted(ranked)[:16]]


def is_named_as_class_file(path: Path) -> bool:
    return not _STRONG_WORDS.isdisjoint(split_words(path.stem))


def read_class_file(path: Path) -> list[ClassEntry]:
    """Return the classes in the file's order, or none if the file is about something else."""
    suffix = path.suffix.lower()
    if suffix in (".yaml", ".yml"):
        entries = _parse_document(read_yaml(path))
    elif suffix == ".json":
        entries = _parse_document(parse_json(read_text(path, _MAX_BYTES), path))
    else:
        entries = _parse_text(read_text(path, _MAX_BYTES))
    if 2 * sum(Path(entry.name).suffix.lower() in IMAGE_SUFFIXES for entry in entries) > len(entries):
        return []
    if 2 * sum(_is_sentence(entry.name) for entry in entries) > len(entries) and not is_named_as_class_file(path):
        return []
    if len(entries) > MAX_CLASSES:
        raise InputError(f"it names {len(entries):,} classes, and the limit is {MAX_CLASSES}", "Shorten it.", path)
    return [entry._replace(name=unicodedata.normalize("NFC", entry.name).replace("\u00a0", " ")) for entry in entries]


def _is_sentence(text: str) -> bool:
    """Whether this is prose. A list of synonyms, as ADE20K has, is long too, but has few words between its commas."""
    words = max(len(part.split()) for part in re.split("[,;/]", text))
    return words >= 8 or (words >= 4 and text.endswith((".", "!", "?")))


def _normalise_title(text: object) -> str:
    return re.sub(r"[\W_]", "", str(text).casefold())


def _parse_integer(value: Any) -> int | None:
    text = str(value).strip().replace("\u2212", "-")
    if not re.fullmatch(_NUMBER_PATTERN, text):
        return None
    number = float(text.replace(",", "."))
    return int(number) if number.is_integer() else None


def _parse_colour(value: Any) -> Colour | None:
    if isinstance(value, str) and re.fullmatch(r"#?[0-9a-fA-F]{6}", value.strip()):
        value = list(bytes.fromhex(value.strip()[-6:]))
    elif isinstance(value, str):
        value = re.findall(r"\d[\d.eE+]*", value)
    if not isinstance(value, list):
        return None
    levels = [level for level in map(_parse_integer, value[:4]) if level is not None and 0 <= level <= 255]
    return (levels[0], levels[1], levels[2]) if len(levels) == len(value) >= 3 else None


def parse_record(record: dict[Any, Any], name: str | None = None, number: int | None = None) -> ClassEntry | None:
    """Parse a row of a table or a JSON object. `name` and `number` come from the key that it was listed under."""
    fields = {_normalise_title(key): value for key, value in record.items()}
    texts = [text.strip() for key in _NAMES if isinstance(text := fields.get(key), str) and text.strip()]
    name = next((text for text in texts if _parse_integer(text) is None), name or next(iter(texts), None))
    numbers = (_parse_integer(fields.get(key)) for key in _NUMBERS)
    number = next((found for found in numbers if found is not None), number)
    bands = [fields.get(band[0], fields.get(band)) for band in ("red", "green", "blue")]
    colour = next(filter(None, map(_parse_colour, [bands, *(fields.get(key) for key in _COLOURS)])), None)
    return ClassEntry(name, number, colour) if name else None


def _parse_document(document: Any) -> list[ClassEntry]:
    """Parse JSON or YAML: a list or a mapping of classes, either at the top or under a key such as `classes`."""
    if isinstance(document, dict):
        fields = {_normalise_title(key): value for key, value in document.items()}
        if isinstance(order := fields.get("regionsclassorder"), list) and isinstance(fields.get("labels"), dict):
            # nnU-Net's regions are lists of values. This key gives the value that stands for each of them.
            regions = [name for name in fields["labels"] if name not in ("background", "ignore")]
            fields["labels"] = fields["labels"] | dict(zip(regions, order, strict=False))
        document = next((fields[key] for key in _LISTS if isinstance(fields.get(key), list | dict)), document)
    entries = []
    if isinstance(document, dict):
        entries = [_parse_item(key, value) for key, value in document.items()]
    elif isinstance(document, list) and all(isinstance(item, str | dict) for item in document):
        entries = [ClassEntry(item) if isinstance(item, str) else parse_record(item) for item in document]
    return [entry for entry in entries if entry] if all(entries) else []


def _parse_item(key: str, value: Any) -> ClassEntry | None:
    """Parse an item of a mapping, which has the name on one side and a number or a colour on the other."""
    if isinstance(value, dict):
        return parse_record(value, key, _parse_integer(key))
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    for name, other in [(value, key), (key, value)] if isinstance(value, str) else [(key, value)]:
        if (number := _parse_integer(other)) is not None:
            return ClassEntry(name, number)
        if colour := _parse_colour(other):
            return ClassEntry(name, None, colour)
    return None


def _parse_text(text: str) -> list[ClassEntry]:
    text = re.sub(r"[\0\u200b]", "", text)
    lines = [line.strip(" \u00a0\ufeff") for line in text.split("\n") if line.strip(' \t,;|"\u00a0')]
    # Skip comments, Excel's `sep=` line, Markdown fences and totals.
    lines = [line for line in lines if not re.match(r"#(?![0-9a-fA-F]{6}\b)|sep=.$|```|(?i:total)\W+\d", line)]
    # A spreadsheet may have a title above its header.
    for start, line in enumerate(lines[:5]):
        for separator in "\t;,| ":
            titles = set(map(_normalise_title, line.split(separator))) & {*_NAMES, *_NUMBERS, *_COLOURS, "r", "red"}
            if len(titles) > 1 and titles & set(_NAMES):
                return _parse_table(lines[start:], separator)
    entries = [_parse_line(line, names_have_numbers=False) for line in lines]
    # The 3 of "car 3" is a mask value only if every line has one, and the names differ without it.
    if any(entry.number is None for entry in entries) or len({entry.name for entry in entries}) < len(entries):
        entries = [_parse_line(line, names_have_numbers=True) for line in lines]
    # A bare name on the first line is not a class if it is a column title, or if all other lines have a colour.
    if entries and entries[0] == ClassEntry(entries[0].name) and _normalise_title(entries[0].name) in _NAMES:
        entries = entries[1:]
    if len(entries) > 2 and entries[0] == ClassEntry(entries[0].name) and all(entry.colour for entry in entries[1:]):
        entries = entries[1:]
    return entries if all(entry.name for entry in entries) else []


def _parse_table(lines: Sequence[str], separator: str) -> list[ClassEntry]:
    try:
        header, *rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    except csv.Error:
        return []
    records = [dict(zip(header, row, strict=False)) for row in rows if row != header]
    entries = [entry for entry in map(parse_record, records) if entry]
    # Remarks and totals below a table have neither a number nor a colour.
    return [entry for entry in entries if entry.number is not None or entry.colour] or entries


def _parse_line(line: str, names_have_numbers: bool) -> ClassEntry:
    """Parse a name with an optional number and colour on either side of it, such as `0 0 0 Void` or `3: car`."""
    # CVAT writes `sky:70,130,180::`.
    if match := re.fullmatch(r"([^:]+):\s*(\d+\s*,\s*\d+\s*,\s*\d+)?\s*:[^:]*:[^:]*", line):
        return ClassEntry(match[1].strip(), None, _parse_colour(match[2]))
    tokens = list(re.finditer(r"[^\s,;:=|()\[\]\"']+", line))
    words = [token for token in tokens if _parse_integer(token[0].rstrip(".")) is None]
    words = [token for token in words if not re.fullmatch(_HEX_PATTERN, token[0])]
    if not words:
        return ClassEntry("")
    start, end = words[0].start(), words[-1].end()
    before = [token[0].rstrip(".") for token in tokens if token.end() <= start]
    after = [token for token in tokens if token.start() >= end]
    # If the numbers after the name are not just a colour's three, the first of them belongs to the name.
    if names_have_numbers and sum(token[0][0] != "#" for token in after) % 3 and line[end : after[0].start()] == " ":
        end = after.pop(0).end()
    rest = before + [token[0] for token in after]
    numbers = [token for token in rest if not token.startswith("#")]
    colour = next((_parse_colour(token) for token in rest if token.startswith("#")), None)
    if colour is None and len(numbers) in (3, 4):
        levels, numbers = (numbers[:3], numbers[3:]) if len(before) == 3 else (numbers[-3:], numbers[:-3])
        colour = _parse_colour(levels)
    name = line[start:end].partition("\t")[0]
    if name.count("(") > name.count(")"):
        name += ")"
    return ClassEntry(name, _parse_integer(numbers[0]) if len(numbers) == 1 else None, colour)
