import pytest

from detector.errors import InputError
from detector.table_reader import parse_table


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("name", ["é", "Zürich", "São João – Praça", "Châtelet", "Ñuñoa"])  # noqa: RUF001
def test_non_ascii_cell_is_decoded_in_each_encoding(name, encoding):
    data = f"Train;Line\r\nT1;{name}\r\n".encode(encoding)
    assert parse_table(data, "the roster", ["train"]) == [(2, {"train": "T1", "line": name})]


def test_row_may_omit_trailing_optional_cells():
    assert parse_table(b"train,line\n\nT1\nT2,4,\n", "the roster", ["train"]) == [
        (3, {"train": "T1"}),
        (4, {"train": "T2", "line": "4"}),
    ]


def test_binary_data_is_rejected():
    with pytest.raises(InputError, match="the roster: not text"):
        parse_table(bytes(range(256)), "the roster", ["train"])
