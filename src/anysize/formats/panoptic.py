"""COCO's panoptic format: a JSON file of segments, beside a folder of the same name with a PNG of ids per image."""

from collections.abc import Iterable
from typing import Any

from anysize.formats import coco
from anysize.formats.annotations import Annotation, AnnotationFile, parse_name
from anysize.formats.base import Format, Match
from anysize.formats.image_finder import path_parts
from anysize.formats.index import PANOPTIC_KEY, FileIndex
from anysize.formats.shapes import PanopticSegment


class Panoptic(Format):
    title = "Panoptic"

    def detect(self, index: FileIndex) -> Iterable[Match]:
        return (Match(index, *found) for found in index.claim_json(PANOPTIC_KEY, _is_panoptic))

    def read(self, match: Match) -> list[AnnotationFile]:
        index, path, content = match.index, match.path, match.content
        entries = {parse_name(entry["id"]): entry for entry in content["categories"]}
        categories = {key: coco.read_category(entry) for key, entry in entries.items()}
        images = coco.read_images(path, content, index.log)
        labelled = []
        for entry in content["annotations"]:
            with index.log.skip_malformed(path):
                image = images[parse_name(entry["image_id"])]
                png = path.with_suffix("") / path_parts(entry["file_name"])[-1]
                modified = png.stat().st_mtime_ns if png.is_file() else 0
                for segment in entry[PANOPTIC_KEY]:
                    key = parse_name(segment["category_id"])
                    shape = PanopticSegment(png, int(segment["id"]), modified)
                    is_crowd, is_stuff = bool(segment.get("iscrowd")), not entries[key].get("isthing", 1)
                    image.annotations.append(Annotation(categories[key], shape, is_crowd, is_stuff=is_stuff))
                labelled.append(image)
        return [AnnotationFile(path, self.title, labelled)]


def _is_panoptic(content: Any) -> bool:
    entries = content.get("annotations") if isinstance(content, dict) else None
    return isinstance(entries, list) and any(isinstance(entry, dict) and PANOPTIC_KEY in entry for entry in entries[:1])
