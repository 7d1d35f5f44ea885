"""Rules on the source of the whole package, which no linter checks."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import pytest

import anysize
from anysize.models.registry import HEADS
from anysize.structures.traits import TASK_TRAITS
from anysize.tasks import TASKS

PACKAGE = Path(anysize.__file__).parent
NAMES = {*TASKS, *HEADS}
MAY_COMPARE_NAMES = ("tasks/", "plan/", "interop/")
STANDALONE = "interop/onnx/standalone/"
"""The parts of an exported script. Its classes stand in for the package's, or for each other, under the same names."""
OTHER_MEANINGS = {
    ("probing/failure.py", "linear"),  # This is torch's function.
}


@pytest.fixture(scope="module")
def modules() -> dict[str, ast.Module]:
    return {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")}


def find_compared_names(module: ast.Module) -> Iterator[tuple[int, str]]:
    """Yield the line and the name for each task or head name in a comparison or in a `case`."""
    for node in ast.walk(module):
        if isinstance(node, ast.Compare):
            operands = [node.left, *node.comparators]
        elif isinstance(node, ast.MatchValue):
            operands = [node.value]
        else:
            continue
        for operand in operands:
            for value in operand.elts if isinstance(operand, ast.Tuple | ast.List | ast.Set) else [operand]:
                if isinstance(value, ast.Constant) and value.value in NAMES:
                    yield node.lineno, str(value.value)


def test_no_two_classes_share_a_name(modules):
    places = defaultdict(list)
    for path, module in modules.items():
        for node in ast.walk(module):
            if isinstance(node, ast.ClassDef) and not path.startswith(STANDALONE):
                places[node.name].append(f"{path}:{node.lineno}")
    assert "Labels" in places
    assert {name: found for name, found in places.items() if len(found) > 1} == {}


def test_task_and_head_names_are_compared_only_in_the_tasks_the_planner_and_interop(modules):
    found = [
        f"{path}:{line} compares '{name}'"
        for path, module in modules.items()
        if not path.startswith(MAY_COMPARE_NAMES)
        for line, name in find_compared_names(module)
        if (path, name) not in OTHER_MEANINGS
    ]
    assert found == []


@pytest.mark.parametrize(
    "source", ['task == "instance"', '"unet" != kind', 'task in (None, "semantic")', 'match kind:\n case "fpn": pass']
)
def test_each_way_to_compare_a_name_is_found(source):
    assert len(list(find_compared_names(ast.parse(source)))) == 1


def test_every_task_has_its_traits():
    assert list(TASKS) == list(TASK_TRAITS)
