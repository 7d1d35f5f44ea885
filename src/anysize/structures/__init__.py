"""The types that data and predictions share."""

from anysize.structures.input_spec import InputSpec
from anysize.structures.labels import IGNORE, Labels
from anysize.structures.sample import Sample
from anysize.structures.schema import ClassInfo, RawValue, Schema

__all__ = ["IGNORE", "ClassInfo", "InputSpec", "Labels", "RawValue", "Sample", "Schema"]
