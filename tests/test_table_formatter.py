from detector.table_formatter import format_table

HEADER = ("name", "count", "note")
ROWS = [("a", 1, "none"), ("longer", 22, "")]


def test_later_columns_are_right_aligned_by_default():
    assert format_table(HEADER, ROWS).splitlines() == ["name    count  note", "a           1  none", "longer     22"]


def test_align_left_applies_to_every_column():
    lines = format_table(HEADER, ROWS, align_left=True).splitlines()
    assert lines == ["name    count  note", "a       1      none", "longer  22"]
