"""Every link, anchor and source path in the Markdown pages exists."""

import re

import pytest
from support.common import PROJECT_ROOT

PAGES = [
    *sorted(PROJECT_ROOT.glob("*.md")),
    *sorted(PROJECT_ROOT.glob("docs/*.md")),
    PROJECT_ROOT / "benchmarks/README.md",
]
for_each_page = pytest.mark.parametrize(
    "page", PAGES, ids=lambda page: str(page.relative_to(PROJECT_ROOT))
)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@for_each_page
def test_link_targets_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target_path = page.parent / target if target else page
        assert target_path.exists(), target
        assert not anchor or anchor in list_anchors(target_path), f"{target}#{anchor}"


@for_each_page
def test_source_paths_exist(page):
    pattern = r"`((?:client_sdk|aggregator|simulations|tests)/[\w/.]+)`"
    for path in re.findall(pattern, page.read_text("utf-8")):
        assert (PROJECT_ROOT / path).exists(), path
