"""The contents of a gallery: a list of images that the reader sorts and filters. `gallery.html` shows it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from anysize.report.page import to_data_url


class Picture:
    """A uint8 `image` (H, W, 3), and `layers` (H, W, 4) by name, of which the reader shows one over it.

    They are encoded at once, so that a gallery takes little memory. `colour` frames the picture. One with `tags` is
    hidden when the reader filters by another tag of the same menu.
    """

    def __init__(
        self,
        caption: str,
        image: np.ndarray,
        layers: Mapping[str, np.ndarray] | None = None,
        *,
        colour: Sequence[int] | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        self.caption, self.colour, self.tags, self.size = caption, colour, dict(tags or {}), image.shape[:2]
        self.url = to_data_url(image)
        self.layer_urls = {name: to_data_url(layer) for name, layer in (layers or {}).items()}


@dataclass(frozen=True)
class Card:
    """One image. Without pictures, it is a line of text."""

    name: str
    figures: Mapping[str, float | None]
    """The numbers to show and to sort by. All cards of a gallery have the same labels."""
    tags: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each menu that filters the gallery, the choices under which this card is shown."""
    pictures: Sequence[Picture] = ()
    """These are shown large."""
    crops: Sequence[Picture] = ()
    """These are shown small, beside the pictures."""
    note: str = ""


@dataclass(frozen=True)
class Gallery:
    cards: Sequence[Card]
    """In the order in which they are shown at first."""
    order: str
    """That order in a few words, such as "Worst first"."""
    layers: Sequence[str] = ()
    """The names of the pictures' layers. The first is shown at first."""
    legend: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The RGB colours that need explaining, by meaning."""

    @property
    def labels(self) -> list[str]:
        return list(self.cards[0].figures) if self.cards else []

    @property
    def menus(self) -> dict[str, list[str]]:
        """The choices of each menu that has any."""
        menus: dict[str, set[str]] = {}
        for card in self.cards:
            for menu, choices in card.tags.items():
                menus.setdefault(menu, set()).update(choices)
        return {menu: sorted(choices) for menu, choices in menus.items() if choices}

    def as_json(self) -> dict[str, Any]:
        """Return what the page's script needs. Tags and notes are indices, which keeps a long list small."""
        tags = [(menu, choice) for menu, choices in self.menus.items() for choice in choices]
        tag_indices = {tag: index for index, tag in enumerate(tags)}
        notes: dict[str, int] = {}
        rows = [
            [
                card.name,
                [_round_figure(figure) for figure in card.figures.values()],
                [tag_indices[menu, choice] for menu, choices in card.tags.items() for choice in choices],
                notes.setdefault(card.note, len(notes)),
            ]
            for card in self.cards
        ]
        return {"labels": self.labels, "tags": tags, "notes": list(notes), "rows": rows}


def _round_figure(figure: float | None) -> float | None:
    if isinstance(figure, int | np.integer):
        return int(figure)
    return None if figure is None or not np.isfinite(figure) else round(float(figure), 2 if abs(figure) > 1 else 4)
