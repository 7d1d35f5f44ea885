import re
from pathlib import Path

import pytest

from anysize.plan.plan import Plan

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_setting_is_documented():
    text = "\n".join(page.read_text("utf-8") for page in PAGES)
    sections = Plan.model_json_schema()["$defs"]
    keys = {key for name, section in sections.items() if name.endswith("Settings") for key in section["properties"]}
    assert sorted(key for key in keys if not re.search(rf"[`.]{key}\b", text)) == []
