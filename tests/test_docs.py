import re

import pytest
from helpers import REPO

PAGES = [REPO / "README.md", REPO / "CHANGELOG.md", *sorted(REPO.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = page.read_text(encoding="utf-8")
    links = [page.parent / link for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    files = [REPO / name for name in re.findall(r"(?<![\w/])(?:configs|tools)/[\w/.-]+\.(?:py|sh)", text)]
    assert links or files
    assert [path for path in links + files if not path.exists()] == []


def test_links_to_sections_find_their_heading():
    links = [
        (page.parent / name if name else page, anchor)
        for page in PAGES
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", page.read_text(encoding="utf-8"))
    ]

    def anchors(page):
        headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.M)
        return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    assert links
    assert [(page.name, anchor) for page, anchor in links if anchor not in anchors(page)] == []
