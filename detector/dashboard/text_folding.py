"""Folds text for searches. `foldText` in web/static/formatters.js is the page's equivalent."""

import unicodedata

# The combining diacritical marks, and the characters that have no decomposition but a usual ASCII spelling.
REPLACEMENTS = dict.fromkeys(range(0x300, 0x370)) | str.maketrans(
    {"œ": "oe", "æ": "ae", "ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "\u2019": "'", "\u2013": "-"}
)


def fold_text(text: str) -> str:
    """Return `text` without differences of letter case, accents, Unicode normal form and whitespace.

    The history stores the result, so a change needs a migration.
    """
    folded = unicodedata.normalize("NFKD", text).casefold()
    if not folded.isascii():
        folded = unicodedata.normalize("NFC", folded.translate(REPLACEMENTS))
    return " ".join(folded.split())
