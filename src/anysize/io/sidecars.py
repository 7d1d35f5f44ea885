"""The files beside a TIFF that say where it lies and which of its pixels hold data."""

from pathlib import Path


def placing_files(path: Path) -> list[Path]:
    """Those that exist of the world files and GDAL's own."""
    worlds = (path.with_suffix(suffix) for suffix in (".tfw", ".TFW", ".tifw", ".wld"))
    return [other for other in (*worlds, Path(f"{path}.aux.xml")) if other.is_file()]


def mask_file(path: Path) -> Path | None:
    return next((other for other in (Path(f"{path}.msk"), Path(f"{path}.MSK")) if other.is_file()), None)


def sidecars(path: Path) -> list[Path]:
    return [*placing_files(path), *filter(None, [mask_file(path)])]
