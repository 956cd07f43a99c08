"""Finds inventory rows by the words of a query."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from detector.dashboard.text_folding import fold_text

ATTENTION_KEYWORD = "attention"
MIN_ID_PREFIX_LENGTH = 6  # shorter words, such as `deaf`, can be hexadecimal numbers too


class SearchTerms(NamedTuple):
    """The searchable parts of one row, after `fold_text`."""

    names: tuple[str, ...]  # of its train and its carriage
    versions: tuple[str, ...]  # of its software and its model, and the model's name
    ids: tuple[str, ...]
    text: str
    needs_attention: bool


def find_matching_indices(rows: Sequence[SearchTerms], query: str) -> list[int]:
    """Match each word of `query`. A complete name or version matches exactly, so a change for T1 misses T10."""
    names = {name for row in rows for name in row.names}
    versions = {version for row in rows for version in row.versions}
    query = fold_text(query)
    name = query.removesuffix(f" {ATTENTION_KEYWORD}")  # a name may contain spaces
    words = [name, *query.removeprefix(name).split()] if name in names else query.split()
    indices = list(range(len(rows)))
    for word in words:
        if word in names:
            indices = [index for index in indices if word in rows[index].names]
        elif word in versions:
            indices = [index for index in indices if word in rows[index].versions]
        elif word == ATTENTION_KEYWORD:
            indices = [index for index in indices if rows[index].needs_attention]
        else:
            pattern = _compile_word(word)
            indices = [index for index in indices if pattern.search(rows[index].text) or _has_id(rows[index], word)]
    return indices


def _compile_word(word: str) -> re.Pattern[str]:
    """Match `word` at the start of a word. A number must be complete, so 2.0 misses 0.2.0, and line-1 line-10."""
    start = r"(?<![^\W_])(?<!\d\.)" if word[0].isalnum() else ""
    end = r"(?![^\W_]|\.\d)" if word[-1].isdecimal() else ""
    return re.compile(start + re.escape(word) + end)


def _has_id(row: SearchTerms, word: str) -> bool:
    return len(word) >= MIN_ID_PREFIX_LENGTH and any(identifier.startswith(word) for identifier in row.ids)
