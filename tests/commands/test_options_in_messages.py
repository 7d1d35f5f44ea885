"""Every option that the source's messages name exists, can be pasted into any shell, and is tried by a test."""

import ast
import re
from pathlib import Path

import typer.main
from pydantic import TypeAdapter

import anysize
from anysize.cli import app
from anysize.formats.settings import DataSettings
from anysize.plan.keys import check_keys, get_section_type, nest_keys
from anysize.plan.plan import Plan

SOURCE = Path(anysize.__file__).parent
PUBLIC_TESTS = Path(__file__).parents[1] / "public"
SETTING = re.compile(r"""--set (["']?)([a-z_.]+)=((?<==)[^\s"';)]*)""")
PLACEHOLDER = re.compile(r"[A-Z]|\{\}|^$|^a=b")
"""Matches a value that the user or the program fills in."""
FLAGS_OF_OTHER_PROGRAMS = {"--force-reinstall", "--index-url", "--no-deps", "--query-gpu", "--format"}
NOT_PASTED = {
    "data.keypoints": "It is offered only for more than 4,096 keypoints.",
    "data.resize.short_side": "It is offered by the import of a config, and does not change how data is read.",
}


def list_texts():
    """Yield each string of the source with its file, apart from docstrings. An f-string's fields become `{}`."""
    for path in sorted(SOURCE.rglob("*.py")):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        skipped = {node.value for node in nodes if isinstance(node, ast.Expr)}
        skipped |= {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                yield path.name, "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in skipped:
                yield path.name, node.value


TEXTS = list(list_texts())
SETTINGS = [
    (name, quote, key, value.rstrip(".,")) for name, text in TEXTS for quote, key, value in SETTING.findall(text)
]


def test_each_setting_exists_and_accepts_its_value():
    assert len(SETTINGS) > 50
    for name, quote, key, value in SETTINGS:
        assert quote == '"' if "[" in value else quote != "'", f"{name}: {key} needs double quotes"
        check_keys(Plan, nest_keys({key: 0}))
        if PLACEHOLDER.search(value):
            continue
        settings, section = nest_keys([f"{key}={value}"]), Plan
        *parents, last = key.split(".")
        for parent in parents:
            settings, section = settings[parent], get_section_type(section.model_fields[parent].annotation)
        if section is DataSettings:
            DataSettings.model_validate(settings)
        else:
            TypeAdapter(section.model_fields[last].rebuild_annotation()).validate_python(settings[last])


def test_each_flag_exists():
    commands = typer.main.get_command(app).commands.values()
    flags = {flag for command in commands for option in command.params for flag in option.opts + option.secondary_opts}
    named = {(name, flag) for name, text in TEXTS for flag in re.findall(r"(?<![\w-])--[a-z][a-z0-9-]+", text)}
    known = flags | {"--help", "--version"} | FLAGS_OF_OTHER_PROGRAMS
    assert {(name, flag) for name, flag in named if flag not in known} == set()


def test_each_data_remedy_occurs_in_a_public_test():
    tests = "".join(path.read_text(encoding="utf-8") for path in PUBLIC_TESTS.glob("test_*.py"))
    remedies = {
        f"{key}={'' if PLACEHOLDER.search(value) else value}"
        for _, _, key, value in SETTINGS
        if key.startswith("data.") and key not in NOT_PASTED
    }
    assert {remedy for remedy in remedies if remedy not in tests} == set()
