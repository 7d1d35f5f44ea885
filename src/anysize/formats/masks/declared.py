"""The classes that a mask file declares itself: GDAL's category names, OME-Zarr's label properties, or band names."""

from pathlib import Path
from typing import Any

from anysize.errors import InputError
from anysize.formats.masks.class_files import ClassEntry, parse_record
from anysize.io.ome_zarr import read_attributes
from anysize.io.text import read_xml
from anysize.structures.schema import MAX_CLASSES

_GDAL_COLUMNS = {"2": "name", "5": "value", "6": "red", "7": "green", "8": "blue"}
"""The columns of a raster attribute table, by the code of their usage."""


def read_declared_classes(mask: Path) -> list[ClassEntry]:
    """Return the name of each value that a mask names. Metadata that cannot be read names nothing."""
    sidecar = mask if mask.suffix.lower() == ".vrt" else mask.with_name(f"{mask.name}.aux.xml")
    try:
        records = (
            _read_zarr_records(mask) if mask.is_dir() else _read_gdal_records(sidecar) if sidecar.is_file() else []
        )
    except InputError:
        return []
    entries = [entry for entry in map(parse_record, records) if entry and entry.number is not None]
    return list({entry.number: entry for entry in entries}.values())


def are_classes_of_objects(entries: list[ClassEntry]) -> bool:
    """Return whether many values share each name, so that the values are objects and the names their classes."""
    return len(entries) > MAX_CLASSES or len(entries) >= 2 * len({entry.name for entry in entries}) > 0


def _read_gdal_records(path: Path) -> list[dict[str, Any]]:
    root = read_xml(path)
    categories = root.findall(".//CategoryNames/Category")
    records: list[dict[str, Any]] = [{"value": value, "name": item.text} for value, item in enumerate(categories)]
    if (table := root.find(".//GDALRasterAttributeTable")) is not None:
        columns = [
            _GDAL_COLUMNS.get(item.findtext("Usage", ""), item.findtext("Name", "")) for item in table.iter("FieldDefn")
        ]
        for number, row in enumerate(table.iter("Row")):
            records.append({"index": number} | dict(zip(columns, (cell.text for cell in row), strict=False)))
    return records


def _read_zarr_records(group: Path) -> list[dict[str, Any]]:
    declared = read_attributes(group).get("image-label")
    records: dict[int, dict[str, Any]] = {}
    for key in ("colors", "properties") if isinstance(declared, dict) else ():
        items = declared.get(key) if declared else None
        for item in items if isinstance(items, list) else ():
            if isinstance(item, dict) and isinstance(value := item.get("label-value"), int):
                records.setdefault(value, {}).update(item, pixel_value=value)
    return [record | {"colour": record.get("rgba")} for record in records.values()]
