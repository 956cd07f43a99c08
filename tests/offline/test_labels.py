import pytest
from hypothesis import given
from hypothesis import strategies as st

from detector.errors import InputError
from detector.offline.labels import Label, load_labelled_recordings, read_labels

EXPECTED_LABELS = [Label(1.5, 2.25, "shout"), Label(3, 9, "standby")]


@pytest.fixture
def read_track(tmp_path):
    def write_then_read(name, text, encoding="utf-8", audio_duration_s=10):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_labels(tmp_path / name, audio_duration_s)

    return write_then_read


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "1.500000\t2.250000\tshout\n3.000000\t9.000000\tstandby\n"),
        ("a.txt", "\ufeff3\t9\tStand-by \r\n\r\n1,5\t2,25\tShout\r\n\\\t200.0\t4000.0\r\n"),
        ("a.txt", 'Line 4, Monday\nstart\tend\tlabel\n"1.5"\t"2.25"\t"shout"\n3,9,standby\n'),
        ("a.txt", "1.5 2.25 shout\n3   9 standby"),
        ("a.csv", "start_s,end_s,label\n1.5,2.25,shout\n3,9,standby\n"),
        (
            "a.CSV",
            "\ufeffLine 4, Monday;;\r\n;;\r\nLabel;Start_s;End_s;Note\r\nSHOUT;1,5;2,25;loud\r\n;;\r\nstandby;3;9\r\n",
        ),
        ("a.csv", '"start_s", "end_s", "label"\n"1,5", "2,25", "shout"\n3, 9, standby'),
    ],
)
def test_track_is_read_in_each_common_format(read_track, name, text):
    assert read_track(name, text) == EXPECTED_LABELS


@pytest.mark.parametrize(
    ("name", "text", "expected_error"),
    [
        ("a.txt", "1\t2\tshout\n\n3\t4\tspeach\n", "line 3: unknown class 'speach'; the nearest valid one is 'speech'"),
        ("a.txt", "notes on the ride\n", "line 1: 'notes' is not a time"),
        ("a.txt", "9\t12\tshout\n", "line 1: 9-12 s is outside the audio"),
        ("a.txt", "-1\t2\tshout\n", "line 1: -1-2 s is outside"),
        ("a.txt", "3\t2\tshout\n", "line 1: .*before it starts"),
        ("a.txt", "1\tnan\tshout\n", "line 1: 'nan' is not a time"),
        ("a.txt", "1\t2\t\n", "line 1: not a label"),
        ("a.csv", "title\nstart_s,end_s,label\n1,2,shout\n3,4,yell\n", "line 4: unknown class"),
        ("a.csv", "start_s,end_s,label\n1,5,2,25,shout\n", "line 2: more cells"),
        ("a.csv", "1,2,shout\n", "no header row"),
        ("a.txt", "0.000000\t9.000000\tcruise\r\n0.000000\t0.000000\tUNCONFIRMED DRAFT: x\r\n", "line 2 marks an unc"),
        ("a.csv", "start_s,end_s,label\n0,0,Unconfirmed draft\n", "line 2 marks an unconfirmed draft"),
        pytest.param("a.txt", "\n" * 3_000_000, "larger than 2 MiB", id="huge"),
    ],
)
def test_invalid_track_error_names_the_line(read_track, name, text, expected_error):
    with pytest.raises(InputError, match=expected_error):
        read_track(name, text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
def test_track_is_read_in_each_spreadsheet_encoding(read_track, name, encoding):
    text = "Trajet à Châtelet\r\nlabel\tstart_s\tend_s\tnote\r\nshout\t1,5\t2,25\t“très fort”\r\nstandby\t3\t9\t€\r\n"
    assert read_track(name, text, encoding) == EXPECTED_LABELS


def test_point_label_counts_only_for_shouts(read_track, caplog):
    labels = read_track("a.txt", "3\t9\tstandby\n1\t1\tcheck this\n2\t2\t\n4\t4\tcruise\n5\t5\tScream\n")
    assert labels == [Label(3, 9, "standby"), Label(5, 6, "scream")]
    assert "4 of its labels mark a point, the first on line 2" in caplog.text


@pytest.fixture
def path(write_wav, tmp_path):
    (tmp_path / "a.txt").write_text("1\t2\tshout\n")
    return write_wav([0.0] * 160_000, "a.wav")


def test_identical_tracks_are_accepted(path, tmp_path):
    (tmp_path / "a.CSV").write_text("start_s,end_s,label\n1,2,shout\n")
    assert load_labelled_recordings([path])[0].labels == [Label(1, 2, "shout")]


def test_conflicting_tracks_are_rejected(path, tmp_path):
    (tmp_path / "a.CSV").write_text("start_s,end_s,label\n1,2,speech\n")
    with pytest.raises(InputError, match=r"a\.CSV and a\.txt give different labels"):
        load_labelled_recordings([path])


TOKENS = [*'\t\n\r ,;|"\\-.0\0é', "1", "2.5", "1e999", "shout", "start_s,end_s,label\n"]


@given(st.sampled_from(["a.txt", "a.csv"]), st.lists(st.sampled_from(TOKENS)))
def test_arbitrary_text_gives_valid_labels_or_single_line_error(tmp_path_factory, name, tokens):
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes("".join(tokens).encode())
    try:
        labels, error_message = read_labels(path, 10), ""
    except InputError as error:
        labels, error_message = [], str(error)
    assert "\n" not in error_message
    assert all(0 <= label.start_s <= label.end_s <= 10 for label in labels)


@pytest.mark.parametrize(
    ("text", "expected_times_s"),
    [
        ('"998","1,002",shout', (998, 1002)),
        ("1,200\t1,205\tshout\n2.5\t4\tspeech", (1200, 1205)),
        ("1.200\t1.205\tshout\n2,5\t4\tspeech", (1200, 1205)),
        ("1,200\t1,205\tshout\n0,500\t4\tspeech", (1.2, 1.205)),
        ("1,200\t3,205\tshout", (1.2, 3.205)),
        ("1.200\t1.800\tshout", (1.2, 1.8)),
        ("1 200,5\t1 205\tshout", (1200.5, 1205)),
        ("20:00.5\t0:20:05\tshout", (1200.5, 1205)),
    ],
)
def test_time_notation_is_inferred_from_the_track(read_track, text, expected_times_s):
    assert Label(*expected_times_s, "shout") in read_track("a.txt", text, audio_duration_s=2000)


@pytest.mark.parametrize("text", ["1,200\t1,205\tshout", "1.200\t1.205\tshout\n3\t4\tspeech"])
def test_ambiguous_time_is_rejected(read_track, text):
    with pytest.raises(InputError, match=r"line 1: '1.200' may mean 1200 or 1\.2;"):
        read_track("a.txt", text, audio_duration_s=2000)
