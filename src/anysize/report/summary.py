"""The opening lines of `check`: the few facts about how the data was read that a user must verify."""

from collections.abc import Sequence

from anysize.data.dataset import Dataset, Record, describe_plane
from anysize.findings import count, some
from anysize.geometry import describe
from anysize.plan.plan import Plan
from anysize.structures import InputSpec

_MAX_LISTED_BANDS = 16


def describe_dataset(dataset: Dataset, plan: Plan) -> list[tuple[str, str]]:
    """Return rows of a label and a text. Each routine finding is a further row, below that of its topic."""
    records = [*(record for part in dataset.splits.values() for record in part), *dataset.test]
    facts = {
        "Task": dataset.task,
        "Layout": dataset.layout,
        "Example": _describe_example(dataset),
        "Splits": ", ".join(f"{split} {images:,}" for split, images in dataset.found.items()),
        "Images": _describe_sizes(records),
        "Axes": _describe_axes(records, plan),
        "Bands": _describe_bands(plan.input),
        "Pixel size": _describe_pixel_size(records, plan),
        "Intensities": _describe_normalisation(plan.input),
        "Objects": f"{dataset.objects:,}" if dataset.objects else "",
        "Keypoints": ", ".join(plan.labels.keypoints.names) if plan.labels.keypoints else "",
        "Flip pairs": _describe_flip_pairs(plan),
        "Class names": "",
        "Ignored": some([*(plan.labels.ignore or plan.data.ignore or ()), *plan.data.ignore_names], 20),
        "Empty": _describe_empty(records, plan),
        "Left out": _describe_left_out(dataset),
    }
    rows = []
    for label, fact in facts.items():
        texts = [finding.message for finding in dataset.findings if finding.topic == label]
        if label == "Ignored" and not (fact or texts):
            fact = "none"
        rows += [("" if number else label, text) for number, text in enumerate(filter(None, [fact, *texts]))]
    return rows


def _describe_example(dataset: Dataset) -> str:
    """Name an image and its label file, unless the layout names them already."""
    # An image that counts as background without a label file is its own `labels`.
    record = min(dataset.splits["train"], key=lambda record: (record.labels == record.image, record.name))
    if dataset.layout.startswith("images with masks"):
        return ""
    folder = dataset.root.parent if dataset.root.is_file() else dataset.root
    is_inside = record.labels.is_relative_to(folder) and ".." not in record.labels.parts
    labels = record.labels.relative_to(folder).as_posix() if is_inside else record.labels.name
    return f"the image {record.name} has its labels in {labels}"


def _describe_sizes(records: Sequence[Record]) -> str:
    heights, widths = zip(*(record.size for record in records), strict=True)
    largest = describe((max(heights), max(widths)))
    if min(heights) < max(heights) or min(widths) < max(widths):
        return f"{min(heights)}x{min(widths)} to {largest}"
    return largest


def _describe_axes(records: Sequence[Record], plan: Plan) -> str:
    refs = [record.ref for record in records if describe_plane(record.ref)]
    text = "each image is a single plane"
    if refs:
        kinds = {
            "position": any(ref.series for ref in refs),
            "time point": any(ref.t is not None for ref in refs),
            "slice": any(ref.z is not None for ref in refs),
        }
        text = f"each {' and '.join(kind for kind, occurs in kinds.items() if occurs)} of a stack is one image"
    return f"{plan.data.axes}, from --axes; {text}" if plan.data.axes else text


def _describe_bands(spec: InputSpec) -> str:
    text = f"{count(spec.channels, 'band')} of {spec.dtype}"
    if spec.band_names:
        text += f": {some((name or 'unnamed' for name in spec.band_names), _MAX_LISTED_BANDS)}"
    if spec.selection:
        text += f" (--bands selects {some(spec.selection, _MAX_LISTED_BANDS)} of the files' {spec.file_bands})"
    return text


def _describe_pixel_size(records: Sequence[Record], plan: Plan) -> str:
    sizes = sorted({record.pixel_size for record in records if record.pixel_size is not None})
    if not sizes:
        return "unknown; if you know it, give it with --pixel-size"
    smallest, largest = str(sizes[0]), str(sizes[-1])
    text = smallest if smallest == largest else f"{smallest} to {largest}"
    text += ", from --pixel-size" if plan.data.pixel_size else ", as the files declare"
    if unknown := len({record.ref for record in records if record.pixel_size is None}):
        text += f"; unknown for {count(unknown, 'image')}"
    if plan.input.pixel_size is None:
        return f"{text}; it is not used"
    if {smallest, largest} != {plan.input.pixel_size}:
        text += f"; images are rescaled to {plan.input.pixel_size}"
    return text


def _describe_normalisation(spec: InputSpec) -> str:
    if spec.normalisation == "image":
        unit = "z-stack" if spec.context else "image"
        return f"each {unit} is normalised by its own 1st and 99th percentile, so its overall brightness does not count"
    return "all images are normalised alike, so brightness counts"


def _describe_flip_pairs(plan: Plan) -> str:
    if plan.labels.keypoints is None:
        return ""
    return ", ".join(f"{first}={second}" for first, second in plan.labels.keypoints.flip_pairs) or "none"


def _describe_empty(records: Sequence[Record], plan: Plan) -> str:
    # An image that was split by region has two records.
    images = {record.ref for record in records}
    filled = {record.ref for record in records if record.class_locations.keys() - {plan.labels.background}}
    if empty := len(images - filled):
        return f"{empty:,} of {count(len(images), 'image')}, in which nothing is marked"
    return "none"


def _describe_left_out(dataset: Dataset) -> str:
    images = sum(finding.images_left_out for finding in dataset.findings)
    unusable = {file for finding in dataset.findings if finding.level == "error" for file in finding.files}
    parts = [count(number, noun) for number, noun in ((images, "image"), (len(unusable), "unusable file")) if number]
    return f"{' and '.join(parts)}; the reasons are below" if parts else "none"
