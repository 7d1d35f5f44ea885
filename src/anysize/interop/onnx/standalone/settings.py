"""The settings of this model."""

# The linker writes each model's values in place of these. Of an `if` on one of them, it keeps the branch that applies.

from typing import Any, Literal

from anysize.geometry import Size

FILE_NAME: str = ""
CHECKSUM: str = ""
"""It identifies the export that these settings belong to."""
NAMES: list[str] = []
"""The name of each class or keypoint."""
VALUES: list[Any] = []
"""The value of each class in the training data."""
VALUE_DTYPE: str = ""
NODATA_VALUE: int = 0
"""The label of a pixel that has no data."""

DTYPE: str = ""
"""The type of the training images."""
BANDS: dict[int, list[int]] = {}
"""For each number of bands that an image may have, the bands that are used."""
MEAN: list[float] = []
"""The mean of each input band. It fills padding and nodata."""
VALUE_RANGE: list[list[float]] = []
"""The lowest and the highest value of each band that the network is given."""
LEVELS: list[dict[str, float]] = []
"""The typical and the extreme values of each band in the training images."""
FILTERS: list[dict[str, Any]] = []
"""Gamma and CLAHE, which are applied in turn to the whole image."""
CONTEXT: int = 0
"""The network also sees this many slices on each side."""
IS_GREY = MAY_HAVE_NODATA = FINDS_FILLS = FINDS_UNITS = NORMALISES_BY_IMAGE = False

SCALE: float = 1.0
"""The network sees images resized by this factor. Its pixels are called working pixels."""
RESIZE: dict[str, Any] = {}
"""The rule by which images are resized first."""
RESCALES = HAS_RESIZE_RULE = ANTIALIASES = RESIZES_AS_OPENCV = RESIZES_AS_PILLOW = False
ALIGN_CORNERS: bool = False

TILE: Size | None = None
"""The largest tile, in working pixels. With None, an image is one tile."""
STRIDE: Size | None = None
OVERLAP: int | None = None
"""If there is no stride, tiles overlap by this, or else by a quarter."""
HALO: int | None = None
"""The margin of a tile that is discarded where another covers it. With None, it is a quarter of the overlap."""
BLEND: Literal["smooth", "uniform"] = "smooth"
PAD_SIZE: Size = (1, 1)
PAD_MULTIPLE: int = 1
"""The working image is padded to at least PAD_SIZE, and to a multiple of this."""
MULTIPLE: int = 1
MINIMUM: int = 1
"""A tile is padded to at least this size, and to a multiple of MULTIPLE."""
GRAPH_SIZE: Size = (1, 1)
GRAPH_MULTIPLE: int = 1
"""The graph takes sides of at least GRAPH_SIZE that are multiples of this."""
GRAPH_NEEDS_PADDING = False

THRESHOLD: float = 0.0
"""The lowest score of an object or a point, or the probability that a region must reach."""
MIN_AREA: float = 0.0
"""The area of the smallest object or region, in pixels of the image."""
BACKGROUND: int | None = None
"""The index of the background class."""
GIVES_LOGITS: bool = True
"""If false, the scores are proportional to the probabilities."""
HAS_THRESHOLD = False
OUTLINE_THRESHOLD: float = 0.0
"""The probability at a region's outline. If it is below THRESHOLD, only pixels that reach that count for MIN_AREA."""
USES_HYSTERESIS = False

MIN_SCORE: float = 0.0
"""Objects with a lower score are dropped before duplicates are sought."""
DUPLICATE_IOU: float = 0.0
"""If two masks have a higher IoU than this, the one with the lower score is a duplicate."""
DUPLICATE_COVER: float = 0.0
"""A mask is also a duplicate if better ones of its class cover more than this share of it."""
REDO_CROWDED: bool = False
"""Whether to run a tile again if it reaches the network's limit on objects."""
LIMITS: list[int] = []
"""Mask R-CNN's limits on proposals and on objects, and the side of the input beyond which they grow with its area."""
QUERIES: int = 0
"""The limit on objects in a tile."""
MIN_DIVERGENCE: float = 0.0
"""Two touching regions are separate objects if the flows across their boundary diverge this much."""

SIGMA: float = 1.0
"""The width of a peak, in working pixels."""
SEPARATION: int = 1
"""Of two peaks of one heatmap that are within this many working pixels, the lower one is dropped."""
SHIFT: tuple[float, float] = (0.0, 0.0)
"""The (x, y) that is added to every point."""
MAX_POINTS: list[int | None] = []
"""The limit on the points of each heatmap in an image."""
ONE_OBJECT: bool = False
OBJECT_SIZE: float = 0.0
"""The span of a typical object, in working pixels."""
KINDS: list[tuple[list[int], float, bool]] = []
"""For each kind of object: its heatmaps, the lowest sum of its points' scores, and whether an image has only one."""
GROUPS_POINTS = False
