"""Versions with known faults cannot be installed. `make test-lowest` runs the suite on the floors themselves."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize(
    ("name", "version", "platform"),
    [
        ("torchvision", "0.28.0", "darwin"),  # RoIAlign's gradient is wrong on mps.
        ("typer", "0.16.0", "linux"),  # It crashes with the current click.
        ("imagecodecs", "2024.9.22", "win32"),  # It cannot read Group 4 TIFFs.
        ("tifffile", "2024.9.20", "win32"),
    ],
)
def test_a_faulty_version_is_excluded(name, version, platform):
    requirements = [
        requirement for requirement in map(Requirement, PROJECT["dependencies"]) if requirement.name == name
    ]
    applicable = [item for item in requirements if not item.marker or item.marker.evaluate({"sys_platform": platform})]
    assert any(version not in requirement.specifier for requirement in applicable)
