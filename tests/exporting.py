"""Writing known labels in the formats of --format, as `predict` does, and drawing labels that are hard to write."""

import numpy as np
from scipy import ndimage

from anysize.formats.export import ImageResult
from anysize.io.open import list_refs, open_raster
from anysize.io.output_record import PredictedPlane
from anysize.structures import Labels
from anysize.structures.raster import ArrayRaster
from anysize.tasks import get_task
from anysize.tasks.object_table import measure_plane, measure_regions
from anysize.tasks.output_files import OutputFiles, Series
from anysize.tasks.writer import Outputs, SpooledLines
from anysize.tiling.regions import Regions
from objects import from_masks


def awkward_ids(size, seed, count=6):
    """Ids from 0 to `count`, with holes, several parts, single pixels, diagonal contacts and parts at every border."""
    rng = np.random.default_rng(seed)
    blur = (0, 1, 3)[seed % 3]
    ids = ndimage.gaussian_filter(rng.random((count - 1, *size)), (0, blur, blur)).argmax(axis=0)
    ids[4:13, 4:13], ids[6:11, 6:11], ids[7, 7], ids[9, 9] = 1, 0, 1, count - 1
    ids[-1, -1] = count
    return ids


def to_objects(ids, classes=3):
    numbers = np.unique(ids[ids > 0])
    return from_masks((ids == number for number in numbers), numbers % classes, scores=[0.9] * len(numbers))


def make_result(labels, schema, image, plane=None):
    """`labels` is a table of objects, or (H, W) class indices."""
    plane = plane or PredictedPlane(image.size)
    if isinstance(labels, np.ndarray):
        raster = ArrayRaster(labels.astype(np.int16))
        regions = Regions(raster, schema.background)
        rows = measure_regions(regions, image, schema).rows
        return ImageResult(image, Labels(semantic=raster), plane, rows=rows, regions=regions.blocks)
    ids = np.arange(len(labels)) + 1
    rows = None if labels.masks is None else measure_plane(labels, ids, image, schema).rows
    return ImageResult(image, Labels(objects=labels), plane, ids, rows)


def export(format, task, schema, labels):
    """Write beside the images, which share a folder. `labels` has a list with the labels of each image's planes."""
    writer, parts = get_task(task).writer(schema, Outputs(formats=(format,))), []
    for path, planes in labels.items():
        refs = list_refs(path)
        series = Series((refs[-1].t or 0) + 1, (refs[-1].z or 0) + 1, False, open_raster(refs[0]).georeference)
        with OutputFiles(path.with_suffix(""), series, name=path.name, input_path=path.name) as files:
            for ref, found in zip(refs, planes, strict=True):
                image = open_raster(ref)
                plane = PredictedPlane(image.size, ref.t, ref.z)
                lines = writer.export(make_result(found, schema, image, plane), files)
                spooled = {plane.name_lines(kind): list(texts) for kind, texts in lines.items()}
                parts.append(SpooledLines(path.name, plane, spooled.__getitem__))
            writer.finish(files)
            written = {file.name.removeprefix(path.stem) for file in files.finish()}
        assert written <= set(writer.endings(series))
    writer.export_tables(parts, path.parent)
    for spool in path.parent.glob("*.spool"):
        spool.unlink()
