"""The types that labels and predictions share."""

from anysize.structures.labels import IGNORE, Labels, Sample
from anysize.structures.schema import ClassInfo, InputSpec, RawValue, Schema

__all__ = ["IGNORE", "ClassInfo", "InputSpec", "Labels", "RawValue", "Sample", "Schema"]
