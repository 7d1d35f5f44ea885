"""Whether the inputs of a job can be linked as its options ask."""

from collections.abc import Mapping

from anysize.errors import InputError
from anysize.findings import count
from anysize.inference.inputs import Input
from anysize.progress import say
from anysize.tasks.writer import Writer

_AXES_REMEDY = "If its planes are time points, add --axes TYX."


def check_linking(inputs: Mapping[str, Input], writer: Writer) -> None:
    """Refuse z-stacks that cannot be tracked, and say so if others are joined through Z."""
    traits, is_tracked = writer.traits, writer.outputs.track
    if traits is None or traits.class_masks:
        return
    has_said, depths = False, dict[str, int]()
    for name, source in inputs.items():
        for series in source.series if source.error is None else ():
            first = depths.setdefault(source.sequence or name, series.slices)
            if series.slices > 1 and is_tracked and traits.keypoints:
                raise InputError(
                    "cannot be tracked, because keypoints are not joined through Z", _AXES_REMEDY, source.path
                )
            if source.sequence is not None and series.slices != first:
                cause = f"has {count(series.slices, 'slice')}, but the first frame of its sequence has {first}"
                raise InputError(cause, "Keep only the frames of one sequence in a folder.", source.path)
            if series.slices > 1 and is_tracked and max(series.frames, series.sequence_length) == 1:
                raise InputError(
                    "has slices but only one time point, so there is nothing to track", _AXES_REMEDY, source.path
                )
            # ImageJ calls the planes of any plain stack slices.
            if series.slices > 1 and traits.object_masks and source.refs[0].axes is None and not has_said:
                say(f"Note: {name} declares slices, so its objects are joined through them in 3D. {_AXES_REMEDY}")
                has_said = True
