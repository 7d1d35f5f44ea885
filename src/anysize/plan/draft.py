"""Settings in the making."""

from typing import Any

from anysize.plan.keys import dotted, merged, nested
from anysize.plan.rules.base import Choice


class Draft:
    """Automatic choices, with what was asked for laid over them."""

    def __init__(self, asked: dict[str, Any]) -> None:
        self.asked = asked
        self._chosen: dict[str, Any] = {}
        self.reasons: dict[str, str] = {}
        self.notes: list[str] = []

    def choose(self, choices: dict[str, Choice]) -> None:
        """A key keeps the first value that it was asked to have, or was given."""
        given = [*dotted(self.asked), *self._chosen]
        for key, choice in choices.items():
            if not any(asked == key or asked.startswith(f"{key}.") for asked in given):
                self._chosen[key] = choice.value
                self.reasons[key] = choice.reason

    def revise(self, key: str, choice: Choice) -> None:
        """Replace an automatic choice."""
        self._chosen[key], self.reasons[key] = choice.value, choice.reason

    @property
    def settings(self) -> dict[str, Any]:
        return merged(nested(self._chosen), self.asked)
