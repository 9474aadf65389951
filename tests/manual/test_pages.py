"""The pages' links lead somewhere, and their lists are complete."""

import itertools
import re

import pytest

from tests.manual.pages import PAGES, tokens_of
from tests.support import ROOT

pytestmark = pytest.mark.anywhere


def anchors_of(page):
    tokens = tokens_of(page)
    titles = (b.content for a, b in itertools.pairwise(tokens) if a.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def links_of(page):
    parts = (part for token in tokens_of(page) for part in token.children or ())
    targets = (part.attrs.get("href") or part.attrs.get("src") for part in parts)
    return [target for target in targets if target and "://" not in target]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    """Sphinx checks those of docs/, but not those of the README or the changelog."""

    def is_broken(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return not target.exists() or (anchor and anchor not in anchors_of(target))

    assert list(filter(is_broken, links_of(page))) == []


def test_the_readme_lists_every_page():
    pages = {f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md")} - {"docs/index.md"}
    assert pages - set(links_of(ROOT / "README.md")) == set()


def test_the_pages_that_the_source_names_exist():
    sources = (
        path for top in ("transformer_engine", "examples") for path in (ROOT / top).rglob("*.py")
    )
    named = {name for path in sources for name in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_each_file_that_patches_torch_is_on_the_page_of_changes():
    package = ROOT / "transformer_engine"
    patching = {path.name for path in package.rglob("*.py") if "@patches.Patch" in path.read_text()}
    listed = set(re.findall(r"`(\w+\.py)`", (ROOT / "docs/torch-changes.md").read_text()))
    assert listed == patching


def test_the_files_that_the_architecture_names_exist():
    named = set(re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text()))
    tops = "transformer_engine", "tests", "qa"
    files = [path.as_posix() for top in tops for path in (ROOT / top).rglob("*.py")]
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []
