"""Writing an HTML page from a template. Each page is one file that loads nothing, and users' text stays text in it."""

import base64
import hashlib
import io
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from anysize.errors import InputError
from anysize.findings import Finding, count, sort_findings
from anysize.io.atomic import write_text
from anysize.plan.plan import Plan, list_main_settings
from anysize.progress import clock

if TYPE_CHECKING:
    from jinja2 import Environment


def require_html_name(path: Path) -> None:
    """Refuse other file names, so that a typing mistake cannot replace one of the user's files with a report."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError("is not the name of an HTML file", "Give --report FILE.html.", path)


@cache
def _open_templates() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    templates = Environment(
        loader=PackageLoader("anysize.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.filters.update(data_url=to_data_url, with_noun=count, clock=clock, css_colour=to_css_colour)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return templates


def write_page(
    path: Path, template: str, title: str, findings: Sequence[Finding] = (), plan: Plan | None = None, **values: Any
) -> None:
    """Render a template that extends `base.html`. With a plan, it is also given `task` and the classes' `colours`."""
    if plan is not None:
        values |= {"task": plan.get_task(), "colours": list(map(to_css_colour, plan.labels.colours()))}
    # The page's content security policy lets only the script with this digest run.
    script = (files("anysize.report") / "templates/gallery.js").read_text("utf-8")
    page = (
        _open_templates()
        .get_template(template)
        .render(
            title=title,
            plan=plan,
            findings=sort_findings(findings, plan.notes if plan else ()),
            settings=list_main_settings(plan) if plan else [],
            script=script,
            script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            **values,
        )
    )
    # A file name that is not valid in the system's encoding has surrogates, which UTF-8 cannot store.
    write_text(path, page.encode("utf-8", "replace").decode())


def to_css_colour(colour: Sequence[int]) -> str:
    return "#{:02x}{:02x}{:02x}".format(*colour)


def to_data_url(picture: np.ndarray) -> str:
    """Encode a uint8 picture (H, W, 3) as a JPEG, or a transparent layer (H, W, 4) without loss."""
    buffer, is_layer = io.BytesIO(), picture.shape[2] == 4
    if is_layer:
        Image.fromarray(picture).save(buffer, "WEBP", lossless=True, quality=10, method=1)
    else:
        Image.fromarray(picture).save(buffer, "JPEG", quality=85, subsampling=0)
    return f"data:image/{'webp' if is_layer else 'jpeg'};base64,{base64.b64encode(buffer.getvalue()).decode()}"
