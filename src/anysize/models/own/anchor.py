"""The search for an input that runs: its channels, and one size. All else is found from there."""

import re
from collections.abc import Callable, Iterator
from itertools import chain, islice, permutations

from torch import nn

from anysize.geometry import Size
from anysize.models.own.guesses import guesses
from anysize.models.own.trials import Trial, Trials

LARGE_SIDES = (1344, 1536, 1792, 1920)
"""Between them, multiples of nearly all that networks divide by."""
_USUAL_SIDES = (224, 384, 512, 448, 320, 480, 672, 960, 1024)
_OBLONG_SIDES = (32, 48, 64, 96, 128, 160, 192, 224, 240, 256, 320, 360, 384, 480, 512, 640, 720, 768, 1024, 1280)
_SIZE_NAMES = re.compile(r"(img|image|input|in|sample|spatial|crop)_?(size|shape|res|resolution|hw)$", re.IGNORECASE)
_CHANNEL_NAMES = re.compile(r"(in|input|n|num|img|image)_?(ch|chans|channels?|bands)$", re.IGNORECASE)
_MOST_CHANNELS_GUESSED = 16
_MOST_GUESSES = 160


def _attributes(module: nn.Module, names: re.Pattern[str]) -> Iterator[object]:
    for part in module.modules():
        for holder in (part, vars(part).get("config")):
            yield from (value for name, value in getattr(holder, "__dict__", {}).items() if names.match(name))


def stated_sizes(module: nn.Module) -> list[Size]:
    """From attributes such as `img_size`."""
    sizes = []
    for value in _attributes(module, _SIZE_NAMES):
        sides = tuple(value[-2:]) if isinstance(value, list | tuple) else (value, value)
        if len(sides) == 2 and all(type(side) is int and 0 < side <= 8192 for side in sides):
            sizes.append(sides)
    return list(dict.fromkeys(sizes))[:4]


def _first_size(trials: Trials) -> Size:
    return (256, 256) if trials.fake else (128, 128)


def likely_channels(module: nn.Module, trials_for: Callable[[int], Trials]) -> list[Trials]:
    """Trials with the channel counts that get furthest into the module, the likeliest first."""
    taken = [part.in_channels for part in module.modules() if isinstance(part, nn.Conv2d)]
    stated = (value for value in _attributes(module, _CHANNEL_NAMES) if type(value) is int)
    counts = dict.fromkeys(chain(taken[:1], (3, 1), stated, range(2, _MOST_CHANNELS_GUESSED + 1), taken))
    leaders = [trials_for(count) for count in islice(filter(None, counts), 3 * _MOST_CHANNELS_GUESSED)]
    # The size may stop them all before the channels are looked at.
    for size in (_first_size(leaders[0]), *stated_sizes(module), (672, 672), (960, 960)):
        steps = {}
        for trials in leaders:
            if trials.running(size):
                return [trials]
            steps[trials] = trial.steps if (trial := trials.at(size)) else 0
        if len(leaders := [trials for trials in steps if steps[trials] == max(steps.values())]) == 1:
            break
    return leaders[:3]


def _candidates(trials: Trials, asked: Size | None) -> Iterator[Size]:
    stated = stated_sizes(trials.module)
    yield from (_first_size(trials), (224, 224), *stated, *([asked] if asked else []))
    yield from ((side, side) for side in _USUAL_SIDES[: None if trials.fake else 4])
    followed: list[Trial] = []
    while (failed := trials.furthest_failure()) and failed not in followed:
        followed.append(failed)
        yield from islice(guesses(trials, failed), _MOST_GUESSES)
    yield from ((side, side) for side in (*_USUAL_SIDES, *LARGE_SIDES, 128, 64, 32))
    errors = [trial.error for side in (224, 384, 512) if (trial := trials.at((side, side))) and trial.error]
    if any(error.raised for error in errors):
        yield from permutations(_OBLONG_SIDES, 2)  # a check may tell nothing of what it wants
    elif len({error.message for error in errors}) == 1:
        return  # the size has nothing to do with it
    # Every remainder, for unpadded convolutions and odd multiples; then whatever may be fixed.
    yield from (
        (side, side) for side in chain(range(257, 321), range(572, 540, -1), range(8, 257), range(328, 1024, 8))
    )


def find_anchor(trials: Trials, asked: Size | None) -> Trial | None:
    return next(filter(None, map(trials.running, _candidates(trials, asked))), None)
