"""What the tasks' rules for choosing a model have in common."""

import numpy as np

from anysize.data.dataset import Dataset

UNMEASURED = "this choice follows the literature, and was never measured with anysize"
_LEAST_SIDE = 160


def unusual_input(dataset: Dataset, scale: float) -> str | None:
    """Why a foundation model, which knows photographs in patches of 16 pixels, does not suit the images."""
    spec = dataset.survey.input
    if spec.channels not in (1, 3):
        return f"foundation models know nothing of {spec.channels} bands"
    side = scale * np.median([min(record.size) for record in dataset.splits["train"]])
    if side < _LEAST_SIDE:
        return f"images of {side:.0f} pixels hold too few of a transformer's patches"
    return None
