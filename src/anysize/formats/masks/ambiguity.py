"""Asking which of several masks or images are meant, with the option that selects each."""

import re
from collections.abc import Sequence

from anysize.errors import InputError
from anysize.findings import format_option, some
from anysize.formats.masks.names import ImageFile

_MAX_OPTIONS = 6


def find_selecting_option(key: str, file: ImageFile, others: Sequence[ImageFile]) -> str | None:
    """Return the `data.masks` or `data.images` option for files named like `file` and unlike `others`, if any."""
    folders = file.name.split("/")[:-1]
    words = re.findall(r"[\W_]?[^\W_]+", file.path.stem)
    texts = [f"{start}{folder}/" for folder in reversed(folders) for start in ("", "/")]
    # The first word is usually a part of the image's own name, so it comes last.
    texts += [*(word for word in words[1:] + words[:1] if re.search(r"[^\W\d_]{2}", word)), file.path.suffix]
    texts += [word + file.path.suffix for word in words[1:][-1:]]
    names = [f"/{other.name.casefold()}" for other in others]
    text = next((text for text in texts if not any(text.casefold() in name for name in names)), None)
    return None if text is None else format_option(f"data.{key}", text)


class AmbiguityError(InputError):
    """Several masks fit one image, or several images fit one mask. `key` is `masks` or `images`."""

    def __init__(self, file: ImageFile, candidates: Sequence[ImageFile], key: str) -> None:
        cause = f"it pairs with several {key}: {some(candidate.name for candidate in candidates)}"
        choices = []
        for candidate in candidates[:_MAX_OPTIONS]:
            others = [file, *(other for other in candidates if other != candidate)]
            if option := find_selecting_option(key, candidate, others):
                choices.append(f"For {key} like {candidate.name}, add {option}.")
        if len(choices) < len(candidates):
            choices.append(f"--set data.{key}=TEXT chooses the {key} whose paths contain the text.")
        remedy = " ".join(choices)
        if key == "masks":
            remedy += " If each mask marks one object or one class, use --set data.parts=true."
        else:
            remedy += (
                " The other files are then not used at all. If they are bands of one image, end their names in "
                "_0000, _0001 and so on, and put them in one folder."
            )
        super().__init__(cause, remedy, file.ref.path)
