"""The links and the generated tables in the manual."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

import pytest

from tests.support import reference_tables
from tests.support.machine import PROJECT_ROOT

PAGES = sorted(page for directory in (".", "docs", "models") for page in (PROJECT_ROOT / directory).glob("*.md"))


@dataclass
class UndescribedSettings:
    timeout_s: float = 1.0


def read_prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def read_anchors(page):
    """Return the heading anchors of `page`, as GitHub derives them."""
    headings = re.findall(r"(?m)^#+ +(.*)", read_prose(page))
    return {re.sub(r"[^\w -]", "", heading.strip().lower()).replace(" ", "-") for heading in headings}


def is_resolvable(link, page):
    path, _, anchor = unquote(link).partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in read_anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT_ROOT)))
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)", read_prose(page))
    assert [link for link in links if not is_resolvable(link, page)] == []


@pytest.mark.parametrize("path", reference_tables.GENERATED_PATHS)
def test_generated_regions_are_up_to_date(path):
    remedy = "run `python -m tests.support.reference_tables`"
    assert (PROJECT_ROOT / path).read_text(encoding="utf-8") == reference_tables.render_file(path), remedy


def test_every_generated_region_is_used():
    text = "".join((PROJECT_ROOT / path).read_text(encoding="utf-8") for path in reference_tables.GENERATED_PATHS)
    names = [match[2] for match in reference_tables.REGION_PATTERN.finditer(text)]
    assert sorted(names) == sorted(reference_tables.render_regions())


def test_setting_without_description_is_rejected():
    with pytest.raises(ValueError, match="timeout_s has no description"):
        list(reference_tables.list_settings(UndescribedSettings))
