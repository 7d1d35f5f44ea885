"""SLEAP's .slp files, through sleap-io. Their points have pixel centres at whole numbers, as anysize's files do."""

import re
from collections.abc import Iterator
from contextlib import closing
from itertools import compress, groupby
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from anysize.errors import InputError
from anysize.formats.annotations import Annotation, AnnotationFile, Category, ImageAnnotations, parse_name
from anysize.formats.base import Format, Match
from anysize.formats.index import FileIndex, relative_name
from anysize.formats.pose_exports import SleapExporter, import_sleap_io
from anysize.io.cache_folder import make_temporary_folder
from anysize.io.video import is_video
from anysize.structures.keypoints import UNLABELLED, VISIBLE, Pair

_VERSION = re.compile(r"(?<=\.v)\d{3}(?=\.)")
"""SLEAP numbers the saved versions of a project, as in labels.v002.slp."""


class Sleap(Format):
    title = "SLEAP"
    exporter = SleapExporter
    first_label_rules = 2

    def detect(self, index: FileIndex) -> Iterator[Match]:
        paths = index.files([".slp"])
        # SLEAP saves the labels that a model was trained on beside its training_config.
        models = {path.parent for path in index.files([".json", ".yaml"]) if path.stem == "training_config"}
        originals = [path for path in paths if path.parent not in models] or paths
        latest = {(path.parent, _VERSION.sub("", path.name)): path for path in originals}
        for path in paths:
            if path in latest.values():
                yield Match(index, path, None)
            else:
                index.log.add("note", "Earlier versions of SLEAP files, and models' copies, are not read: <n>.", path)

    def read(self, match: Match) -> list[AnnotationFile]:
        index, path = match.index, match.path
        try:
            # Videos are not opened at their stated paths, which may be stale or on a network.
            labels = import_sleap_io(path).load_slp(str(path.resolve()), open_videos=False)
        except OSError as error:
            raise ValueError(str(error)) from error
        categories = {
            id(skeleton): _read_skeleton(skeleton, number, len(labels.skeletons))
            for number, skeleton in enumerate(labels.skeletons, 1)
        }
        frames = [frame for frame in labels.labeled_frames if frame.user_instances or frame.is_negative]
        is_predicted = not any(frame.user_instances for frame in frames)
        if is_predicted:
            frames = [frame for frame in labels.labeled_frames if frame.instances or frame.is_negative]
        else:
            _report_predictions(labels.labeled_frames, path, index)
        video_numbers = {id(video): number for number, video in enumerate(labels.videos)}
        tracks = {id(track): number for number, track in enumerate(labels.tracks)}
        images = []
        frames.sort(key=lambda frame: (video_numbers[id(frame.video)], frame.frame_idx))
        for number, group in groupby(frames, lambda frame: video_numbers[id(frame.video)]):
            of_video = list(group)
            listed = _list_images(labels.videos[number], [int(frame.frame_idx) for frame in of_video], path, index)
            for image, frame in zip(listed, of_video, strict=True):
                for instance in frame.instances if is_predicted else frame.user_instances:
                    image.annotations += _read_instance(instance, categories[id(instance.skeleton)], tracks)
                image.is_unlabelled = not (image.annotations or frame.is_negative)
                image.origin = "predicted" if is_predicted else "labelled"
                images.append(image)
        return [AnnotationFile(path, self.title, images, tuple(categories.values()), is_predicted=is_predicted)]


def _read_skeleton(skeleton: Any, number: int, count: int) -> Category:
    names = tuple(map(parse_name, skeleton.node_names))
    if len(set(names)) < len(names):
        raise ValueError("its skeleton has two nodes of one name")

    def name_pairs(pairs: Any) -> tuple[Pair, ...]:
        return tuple((names[first], names[second]) for first, second in pairs)

    # SLEAP's own name for a skeleton, such as Skeleton-3, differs between the files of one project.
    name = "animal" if count == 1 else parse_name(skeleton.name or f"animal {number}")
    flip_pairs = name_pairs(sorted(map(sorted, skeleton.symmetry_inds)))
    return Category(name, number, names, name_pairs(skeleton.edge_inds), flip_pairs or None)


def _read_instance(instance: Any, category: Category, tracks: dict[int, int]) -> list[Annotation]:
    """SLEAP trains on a node that is switched off as on background. An instance without any node is left out."""
    positions = instance.numpy()
    is_visible = np.isfinite(positions).all(axis=1)
    points = np.column_stack([positions, np.where(is_visible, VISIBLE, UNLABELLED)])
    absent = tuple(compress(category.keypoints, ~is_visible))
    annotation = Annotation(category, point_names=category.keypoints, points=points, absent_points=absent)
    annotation.track = tracks.get(id(instance.track))
    return [annotation] if is_visible.any() else []


def _report_predictions(frames: list[Any], path: Path, index: FileIndex) -> None:
    only_predicted = sum(bool(frame.instances) and not frame.user_instances for frame in frames)
    index.log.add("note", "Frames with only predicted instances are not labels: <n>.", path, only_predicted)
    incomplete = sum(0 < len(frame.user_instances) < len(frame.predicted_instances) for frame in frames)
    cause = "Frames with more predicted instances than labelled ones: <n>. An animal without a label is background"
    index.log.add("warning", f"{cause}, so double-click the correct predictions in SLEAP.", path, incomplete)


def _list_images(video: Any, frames: list[int], path: Path, index: FileIndex) -> list[ImageAnnotations]:
    """Return an entry without annotations for each frame of a video, of a list of images, or of the file itself."""
    metadata = video.backend_metadata
    if "crop" in metadata:
        raise InputError("its labels are on a cropped view of a video", "Apply the crop with sleap-io first.", path)
    if isinstance(video.filename, list):
        return [ImageAnnotations(video.filename[frame]) for frame in frames]
    if metadata.get("filename") != ".":
        source = ImageAnnotations(video.filename)
        (index.finder.video_finder if is_video(Path(source.name)) else index.finder).locate([source], path)
        return [ImageAnnotations(source.name, path=source.path, t=frame) for frame in frames]
    from sleap_io.io.video_reading import HDF5Video

    folder, images = make_temporary_folder(), []
    prefix = f"{relative_name(path, index.root)}/{metadata['dataset'].removesuffix('/video')}"
    with closing(HDF5Video(str(path.resolve()), dataset=metadata["dataset"])) as embedded:
        for frame in frames:
            image = ImageAnnotations(f"{prefix}/frame{frame:06d}.png", is_embedded=True)
            if embedded.has_frame(frame):
                pixels, image.path = embedded[frame], folder / f"frame{frame:06d}.png"
                Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels).save(image.path, compress_level=1)
            images.append(image)
    return images
