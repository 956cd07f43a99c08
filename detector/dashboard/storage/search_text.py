"""The column `search_text`, which holds a row's folded text, because SQLite folds only the case of ASCII letters."""

import sqlite3
from functools import lru_cache

from detector.dashboard.text_folding import fold_text

SEARCHED_COLUMNS = {
    "events": ("train", "carriage", "microphone", "environment", "next_stop", "id"),
    "incidents": ("note", "notes", "operator", "taken_by"),
}

_fold_cached = lru_cache(maxsize=4096)(fold_text)


def build_search_text(*values: object) -> str:
    """Join the folded `values` with newlines, and put a tab before the last. Folded text contains neither."""
    *leading, last = map(str, values)
    return "\n".join(map(_fold_cached, leading)) + f"\t{fold_text(last)}"


def fill_search_text(connection: sqlite3.Connection) -> None:
    """Set `search_text` in every row, for a migration. A value that is not valid UTF-8 must not abort it."""
    connection.create_function(
        "build_search_text", -1, lambda *values: build_search_text(*(item.decode(errors="replace") for item in values))
    )
    for table, columns in SEARCHED_COLUMNS.items():
        arguments = ", ".join(f"CAST({column} AS BLOB)" for column in columns)
        connection.execute(f"UPDATE {table} SET search_text = build_search_text({arguments})")
