"""The manual keeps up with the product. tests/deploy has the same check for metrics."""

import re
from pathlib import Path

import pytest

from bench.harness.servers import ROOT, serve
from docs import settings_page

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_settings_page_is_what_the_class_generates():
    assert settings_page.PAGE.read_text() == settings_page.page(), "run `make docs`"


def test_every_route_is_in_the_api_page(synthetic):
    with serve(synthetic("tiny"), "--device", "cpu", "-c", 256) as server:
        paths = server.http.get("/openapi.json").json()["paths"]
    text = (ROOT / "docs" / "api.md").read_text()
    routes = [
        f"`{method.upper()} {re.sub(r'{.*}', '{id}', path)}`" for path in paths for method in paths[path]
    ]
    assert len(routes) > 10
    assert [route for route in routes if route not in text] == []


@pytest.mark.parametrize(("index", "folder"), [("README.md", "docs"), ("CONTRIBUTING.md", "docs/dev")])
def test_every_page_is_listed(index, folder):
    pages, text = [page.name for page in (ROOT / folder).glob("*.md")], (ROOT / index).read_text()
    assert pages
    assert [page for page in pages if f"({folder}/{page})" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = Path(page.parent, target) if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_that_a_page_names_exist(page):
    named = re.findall(r"`((?:engine|server|tuning|tests|deploy)/(?!\.env)[\w/.-]*)`", page.read_text())
    assert [path for path in named if not (ROOT / path).exists()] == []
