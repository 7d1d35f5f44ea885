"""Convert and build every full config of an mmsegmentation release, and count the parts that are refused.

pip download --no-deps mmsegmentation==1.2.2 && python -m zipfile -e mmsegmentation-1.2.2-*.whl wheel
python benchmarks/mmseg_configs.py wheel/mmseg/.mim/configs
"""

import argparse
import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from anysize.errors import InputError
from anysize.interop.mmseg.config import read_config
from anysize.interop.mmseg.conversion import read_plan_settings
from anysize.interop.mmseg.heads import read_class_count
from anysize.interop.mmseg.model import build_meta_network, find_auxiliary_heads, get_decode_head
from anysize.interop.mmseg.names import to_mmseg_name
from anysize.interop.mmseg.weights import make_supplied_tensors
from anysize.interop.section import ConfigSection
from anysize.plan.keys import validate_settings
from anysize.plan.plan import Plan

LEFT_OUT = re.compile(r"position_index|^auxiliary_head\.|cls_token")
"""Buffers, auxiliary heads that a note names, and the class token of a ViT that does not use it."""


def compute_shapes(config: ConfigSection) -> dict[str, list[int]]:
    """Build the config's plan on the meta device, and return the shapes of its weights under mmsegmentation's names."""
    settings = read_plan_settings(config)
    count = read_class_count(get_decode_head(config)) or 2
    labels = {"classes": [{"name": str(index), "value": index} for index in range(count)]}
    model = validate_settings(Plan, settings | {"labels": labels}).model
    prefixes = list(find_auxiliary_heads(config))
    state = build_meta_network(config, model, count).state_dict()
    shapes = {to_mmseg_name(name, model, prefixes): tensor.shape for name, tensor in state.items()}
    supplied = make_supplied_tensors(model, shapes)
    return {name: squeeze(shape) for name, shape in shapes.items() if name not in supplied}


def squeeze(shape: Sequence[int]) -> list[int]:
    return [side for side in shape if side != 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", type=Path)
    parser.add_argument("--list", type=Path, help="write one config for each distinct set of weights here")
    parser.add_argument("--shapes", type=Path, help="compare with what mmseg_shapes.py recorded")
    options = parser.parse_args()
    recorded = json.loads(options.shapes.read_text()) if options.shapes else {}
    counts, refused, notes, distinct = Counter(), Counter(), Counter(), {}
    for path in sorted(options.configs.glob("*/*.py")):
        config = read_config(path)
        if "model" not in config:
            continue
        counts["full configs"] += 1
        try:
            shapes = compute_shapes(config)
        except InputError as error:
            parts = re.findall(r"the ((?:model|backbone|neck|decode_head) \S+)", error.cause)
            counts["refused, naming the part" if parts else "refused for another reason"] += 1
            refused.update(parts or [str(error)])
            continue
        if any(note.startswith("Validation and prediction do not use") for note in config.notes):
            counts["built, but without a step of the test pipeline"] += 1
            continue
        counts["converted and built"] += 1
        notes.update(note for note in config.notes if "starts from" not in note)
        distinct.setdefault(json.dumps(shapes), path)
        if path.name in recorded:
            expected = {name: squeeze(shape) for name, shape in recorded[path.name].items()}
            differing = {name for name in {*expected, *shapes} if expected.get(name) != shapes.get(name)}
            differing = {name for name in differing if name in shapes or not LEFT_OUT.search(name)}
            counts[f"names and shapes {'DIFFER' if differing else 'equal'}"] += 1
            if differing:
                print(path.name, *sorted(differing)[:4])
    if options.list:
        options.list.write_text("\n".join(map(str, distinct.values())))
    for title, counter in (("Notes", notes), ("Parts refused", refused), ("Configs", counts)):
        print(title, *(f"{count:5} {name}" for name, count in counter.most_common()), sep="\n")


if __name__ == "__main__":
    main()
