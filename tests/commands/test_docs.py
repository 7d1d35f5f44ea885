import re
import runpy
from pathlib import Path

import pytest
import yaml

from anysize.formats.table import format_names

ROOT = Path(__file__).parents[2]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]
SETTINGS = ROOT / "docs/reference/settings.md"


def list_anchors(page):
    text = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken.append(f"{name}#{anchor}")
    assert broken == []


def test_the_pages_that_the_source_names_exist():
    files = [*ROOT.glob("src/**/*.py"), *ROOT.glob("benchmarks/*.py")]
    named = {name for file in files for name in re.findall(r"docs/[\w/-]+\.md", file.read_text("utf-8"))}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_navigation_has_every_page():
    first, *sections = yaml.safe_load((ROOT / "mkdocs.yml").read_text("utf-8"))["nav"]
    listed = [first, *(name for section in sections for names in section.values() for name in names)]
    assert sorted(ROOT / "docs" / name for name in listed) == MANUAL


def test_the_settings_page_is_current():
    generated = runpy.run_path(str(ROOT / "docs/scripts/settings.py"))["render"]()
    assert SETTINGS.read_text("utf-8") == generated, "run python docs/scripts/settings.py"


def test_the_settings_that_pages_name_exist():
    keys = set(re.findall(r"^- `([\w.]+)`", SETTINGS.read_text("utf-8"), re.MULTILINE))
    sections = "|".join({key.split(".")[0] for key in keys if "." in key} - {"model"})
    text = "\n".join(page.read_text("utf-8") for page in MANUAL)
    named = re.findall(rf"[`\" ]((?:{sections})\.(?!(?:csv|txt|yaml|json|py)\b)[a-z_.]*[a-z])[`=\"]", text)
    assert named and sorted({name for name in named if not any(f"{key}.".startswith(f"{name}.") for key in keys)}) == []


def test_every_annotation_format_is_listed():
    text = (ROOT / "docs/reference/annotations.md").read_text("utf-8")
    assert [name for name in format_names() if f"`{name}`" not in text] == []
