"""Whether objects of one class lie on top of each other in the labels, as cells in a smear do."""

import numpy as np

from anysize.data.dataset import Dataset
from anysize.methods.instance_settings import InstanceSettings
from anysize.plan.rules.base import Choice
from anysize.structures.overlaps import covered

_RECORDS = 30
_OBJECTS_OF_EACH = 100
_COMMON = 0.02


def choose_settings(dataset: Dataset) -> dict[str, Choice]:
    """Where labelled objects nest, predicted ones that do are no duplicates."""
    records, nested = dataset.splits["train"], []
    for record in records[:: max(len(records) // _RECORDS, 1)]:
        objects = dataset.annotations(record)
        own = np.flatnonzero(~objects.crowd)
        some = objects[own[np.argsort(objects.windows[own, 0])[:_OBJECTS_OF_EACH]]]
        nested.append(covered(some[np.argsort(-some.pixel_counts())], InstanceSettings().duplicate_cover))
    share = np.concatenate(nested).sum() / max(sum(map(len, nested)), 1)
    reason = f"{share:.0%} of the labelled objects lie mostly on others of their class"
    return {"instance.duplicate_cover": Choice(1.0, reason)} if share > _COMMON else {}
