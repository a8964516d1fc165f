import functools
import itertools
import re
from urllib.parse import urlsplit

import pytest

from tests.docs.manual import PAGES, ROOT, inline, tokens


@functools.cache
def anchors(path):
    """As GitHub makes them."""
    found = set()
    for opening, heading in itertools.pairwise(tokens(path)):
        if opening.type == "heading_open":
            words = "".join(child.content for child in heading.children)
            slug = re.sub(r"[^\w\- ]", "", words.lower()).replace(" ", "-")
            found.add(next(each for n in itertools.count() if (each := f"{slug}-{n}" if n else slug) not in found))
    return found


def links(page):
    return [urlsplit(each.attrGet("href") or each.attrGet("src")) for each in inline(page, "link_open", "image")]


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_resolve(page):
    broken = []
    for link in links(page):
        target = ((ROOT / page).parent / link.path).resolve() if link.path else ROOT / page
        if not link.scheme and not (target.exists() and (not link.fragment or link.fragment in anchors(target))):
            broken.append(link.geturl())
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - {link.path for link in links("README.md")} == {"README.md"}


def test_the_source_files_that_the_contributors_notes_name_exist():
    quoted = [each.content for each in inline("docs/contributing.md", "code_inline")]
    named = [name for name in quoted if re.search(r"\w(\.py|\.proto|/)$", name)]
    folders = [ROOT, ROOT / "allocator", ROOT / "tests"]
    assert len(named) > 50
    assert [name for name in named if not any((folder / name).exists() for folder in folders)] == []
