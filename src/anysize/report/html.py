"""Rendering a page: one HTML file that needs nothing else, in which users' text stays text."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from anysize.errors import InputError
from anysize.findings import Finding
from anysize.io.atomic import write_text
from anysize.plan.describe import main_settings
from anysize.plan.plan import Plan


def require_html_name(path: Path) -> None:
    """A slip must not replace one of the user's other files with a report."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError("is not the name of an HTML file", "Give --report FILE.html.", path)


def _embedded(picture: np.ndarray) -> str:
    buffer = io.BytesIO()
    Image.fromarray(picture).save(buffer, "JPEG", quality=85, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def write_page(path: Path, template: str, plan: Plan, findings: Sequence[Finding], **values: Any) -> None:
    templates = Environment(
        loader=PackageLoader("anysize.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.filters["embedded"] = _embedded
    page = templates.get_template(template).render(
        colours=[f"#{red:02x}{green:02x}{blue:02x}" for red, green, blue in plan.labels.colours()],
        findings=[*findings, *(Finding("note", note) for note in plan.notes)],
        settings=main_settings(plan),
        **values,
    )
    write_text(path, page)
