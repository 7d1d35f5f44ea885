"""The `instance` section of a plan."""

from anysize.settings import Settings, Share


class InstanceSettings(Settings):
    min_score: Share = 0.05
    """Objects below this are dropped. It is low because AP rewards doubtful guesses."""
    score_threshold: Share = 0.5
    """Objects from this score up are counted, listed and drawn. Validation chooses it."""
    duplicate_iou: Share = 0.7
    """Of two objects whose masks overlap by more than this, the one with the lower score is a duplicate."""
    duplicate_cover: Share = 0.7
    """So is an object of which better ones of its class cover more than this share. At 1, objects may nest."""
    redo_crowded: bool | None = None
    """Redo a tile that reaches the network's limit on objects. None: yes, unless `duplicate_iou` is 1."""

    @property
    def redoes_crowded_tiles(self) -> bool:
        # An imported model keeps its duplicates, because it gives exactly what its own library gives.
        return self.duplicate_iou < 1 if self.redo_crowded is None else self.redo_crowded
