"""Writing small files as labelling tools and GIS programs write them. Nothing here imports anysize."""

import base64
import io
import itertools
import warnings
import zlib

import numpy as np
import pyogrio.raw
import rasterio
import shapely
from PIL import Image
from roifile import ROI_TYPE, ImagejRoi, roiwrite

UTM = "EPSG:32616"
ORIGIN = (733_000, 3_725_000)
PIXEL = 0.5


def write_geotiff(path, pixels=None, left=0, crs=UTM, size=(40, 60), **options):
    """A raster whose corner is `left` pixels east of `ORIGIN`. Without `pixels` it is RGB noise."""
    if pixels is None:
        pixels = np.random.default_rng(zlib.crc32(path.name.encode())).integers(1, 256, (*size, 3), np.uint8)
    bands = np.atleast_3d(pixels).transpose(2, 0, 1)
    if "gcps" not in options:
        options["transform"] = rasterio.Affine(PIXEL, 0, ORIGIN[0] + PIXEL * left, 0, -PIXEL, ORIGIN[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    shape = dict(zip(("count", "height", "width"), bands.shape, strict=True))
    with rasterio.open(path, "w", "GTiff", dtype=bands.dtype, crs=crs, **shape, **options) as file:
        file.write(bands)
    return path


def on_map(geometry):
    """Move a geometry from the pixels of the raster at `ORIGIN` to UTM."""
    return shapely.transform(geometry, lambda points: points * (PIXEL, -PIXEL) + ORIGIN)


def write_layer(path, geometries, crs=UTM, layer=None, **columns):
    """Write with GDAL, in the format of the suffix. A GeoPackage gains a layer at each call."""
    path.parent.mkdir(parents=True, exist_ok=True)
    values = [np.array(column, object if isinstance(column[0], str) else None) for column in columns.values()]
    kind = geometries[0].geom_type if path.suffix == ".shp" else "Unknown"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pyogrio.raw.write(
            path, shapely.to_wkb(geometries), values, list(columns), layer=layer, geometry_type=kind, crs=crs
        )
    return path


def qupath_object(ring, name=None, kind="annotation", plane=None, **members):
    geometry = {"type": "Polygon", "coordinates": [[*ring, ring[0]]]} | ({"plane": plane} if plane else {})
    properties = {"objectType": kind} | ({"classification": {"name": name, "color": [1, 2, 3]}} if name else {})
    return {"type": "Feature", "geometry": geometry, "properties": properties, **members}


def cvat_polygon(label, ring, extra="", tag="polygon"):
    return f'<{tag} label="{label}" points="{";".join(f"{x},{y}" for x, y in ring)}" {extra}/>'


def cvat_mask(label, mask, left, top):
    flat = mask.ravel()
    counts = np.diff([0, *np.flatnonzero(np.diff(flat, prepend=False)), flat.size])
    box = f'left="{left}" top="{top}" width="{mask.shape[1]}" height="{mask.shape[0]}"'
    return f'<mask label="{label}" rle="{", ".join(map(str, counts))}" {box}/>'


def write_cvat_xml(path, body, meta=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = f'<?xml version="1.0" encoding="utf-8"?>\n<annotations><version>1.1</version><meta>{meta}</meta>{body}'
    path.write_text(f"{text}</annotations>\n", encoding="utf-8")
    return path


def write_cvat_images(path, shapes_by_name, size, meta=""):
    stated = f'width="{size[1]}" height="{size[0]}"'
    images = (f'<image name="{name}" {stated}>{shapes}</image>\n' for name, shapes in shapes_by_name.items())
    return write_cvat_xml(path, "".join(images), meta)


def to_percent(points, size):
    return (np.divide(points, size[::-1]) * 100).tolist()


def studio_region(kind, label, size, id=None, parent=None, **value):
    stated = {"original_height": size[0], "original_width": size[1], "from_name": "tag", "to_name": "image"}
    return {"id": id, "parentID": parent, "type": kind, "value": value | {kind: [label]}, **stated}


def studio_task(url, results, **annotation):
    return {"data": {"image": url}, "annotations": [{"result": results, **annotation}], "predictions": []}


def studio_brush(mask):
    """Pack a mask as a red RGBA image, with runs of both kinds: repeated values, and values in turn."""
    values = (np.dstack([mask, 0 * mask, 0 * mask, mask]) * 255).ravel().tolist()
    widths = (3, 4, 8, 16)
    bits = [f"{len(values):032b}{7:05b}", *(f"{width - 1:04b}" for width in widths)]
    runs = [(value, len(list(group))) for value, group in itertools.groupby(values)]
    for is_long, group in itertools.groupby(runs, lambda run: run[1] > 3):
        if is_long:
            bits += [f"111{length - 1:016b}{value:08b}" for value, length in group]
        else:
            literal = [value for value, length in group for _ in range(length)]
            bits += [f"011{len(literal) - 1:016b}", *(f"{value:08b}" for value in literal)]
    return np.packbits(np.array(list("".join(bits)), np.uint8)).tolist()


def supervisely_bitmap(title, mask, left, top):
    picture, buffer = Image.fromarray(mask.astype(np.uint8)), io.BytesIO()
    picture.putpalette([0, 0, 0, 255, 255, 255])
    picture.save(buffer, "PNG", transparency=0)
    data = base64.b64encode(zlib.compress(buffer.getvalue())).decode()
    return {"classTitle": title, "geometryType": "bitmap", "bitmap": {"data": data, "origin": [left, top]}}


def supervisely_image(objects, size, tags=()):
    return {"tags": [{"name": tag} for tag in tags], "size": {"height": size[0], "width": size[1]}, "objects": objects}


def make_roi(points=None, kind="POLYGON", **fields):
    roi = ImagejRoi(version=228) if points is None else ImagejRoi.frompoints(np.array(points))
    roi.roitype = ROI_TYPE[kind]
    for name, value in fields.items():
        setattr(roi, name, value)
    return roi


def write_rois(path, rois):
    path.parent.mkdir(parents=True, exist_ok=True)
    roiwrite(path, rois, name=[f"{number}" for number in range(len(rois))], mode="w")
    return path


def encode_runs(mask, by_rows=False, first=1, is_relative=False):
    """Kaggle's text of starts and lengths."""
    edges = np.flatnonzero(np.diff((mask if by_rows else mask.T).ravel(), prepend=False, append=False))
    if is_relative:
        return " ".join(map(str, np.diff(edges, prepend=0)))
    return " ".join(f"{start + first} {stop - start}" for start, stop in edges.reshape(-1, 2))
