import time

import numpy as np
import pytest

from detector.errors import InputError
from detector.offline.labels import Label, load_labelled_recordings
from detector.offline.speed_logs import read_phases

BREAKPOINTS_S = [0, 20, 40, 80, 100, 120]
EXPECTED_PHASES = ["standby", "departure", "cruise", "arrival", "standby"]


def get_speed_m_s(times_s):
    return np.interp(times_s, BREAKPOINTS_S, [0, 0, 18, 17, 0, 0])


def make_log(header="time_s,speed_m_s", format_row=lambda s, v: f"{s:g},{v:.2f}", times_s=range(121)):
    return "\n".join([header, *(format_row(second, get_speed_m_s(second)) for second in times_s)])


def format_noisy_row(second, speed):
    return f"{second:g},{speed + (speed > 0) * np.random.default_rng(round(second * 10)).normal(0, 0.15):.2f}"


@pytest.fixture
def read_log(tmp_path):
    def write_then_read(text, audio_duration_s=120):
        (tmp_path / "a.csv").write_text(text)
        return read_phases(tmp_path / "a.csv", audio_duration_s)

    return write_then_read


LOGS = {
    "clean": make_log(),
    "whole km/h": make_log("Line 4;;\n\nSpeed (km/h);Time (s);doors", lambda s, v: f"{v * 3.6:.0f};{s},0;closed"),
    "mph": make_log("t\tspeed_mph", lambda s, v: f"{s}\t{v / 0.44704:.1f}"),
    "m/s, not stated": make_log("time,speed"),
    "km/h, not stated": make_log("time,speed", lambda s, v: f"{s},{v * 3.6}"),
    "slow, in km/h, not stated": make_log("time,speed", lambda s, v: f"{s},{v * 2.3}"),
    "milliseconds": make_log("time_ms,speed_m_s", lambda s, v: f"{s * 1000},{v}"),
    "a clock": make_log(format_row=lambda s, v: f"0:{s // 60:02}:{s % 60:02},{v}"),
    "started earlier": "recording_start_s: 30\n" + make_log(format_row=lambda s, v: f"{s + 30},{v}"),
    "started later": "recording_start_s=-12.5\n" + make_log(format_row=lambda s, v: f"{s - 12.5},{v}"),
    "Unix time, in milliseconds": "recording_start_s,1800000000\n"
    + make_log("time_ms,speed_m_s", lambda s, v: f"{(s + 1_800_000_000) * 1000},{v}"),
    "time of day, from a spreadsheet": 'Line 4;\n"Recording_start_s";"10:00:00";\n'
    + make_log("time;speed_m_s", lambda s, v: f"10:{s // 60:02}:{s % 60:02};{v}"),
    "driving backwards": make_log(format_row=lambda s, v: f"{s},{-v}"),
    "newest first, and longer than the audio": make_log(times_s=range(300, -60, -1)),
    "only its corners": make_log(times_s=BREAKPOINTS_S),
    "noisy": make_log(format_row=format_noisy_row, times_s=np.arange(0, 120.1, 0.5)),
}


@pytest.mark.parametrize("variant", LOGS)
def test_log_is_read_in_each_common_format(read_log, variant):
    starts_s, _, names = zip(*read_log(LOGS[variant]), strict=True)
    assert list(names) == EXPECTED_PHASES
    assert starts_s == pytest.approx(BREAKPOINTS_S[:-1], abs=1.5)


@pytest.mark.parametrize("title", ["Recording start: 01:05", "Recording start;2027-01-04 10:00", "offset_s: 30"])
def test_ambiguous_start_line_is_ignored_with_a_warning(read_log, title, caplog):
    assert read_log(f"Line 4\n{title}\n{make_log()}") == read_log(make_log())
    assert "line 2 is ignored; to shift the times, write `recording_start_s: TIME`" in caplog.text


def test_gap_in_log_has_no_phase(read_log):
    phases = read_log(make_log(format_row=lambda s, v: f"{s}," if 50 < s < 70 else f"{s},{v}"))
    cruises = [(start_s, end_s) for start_s, end_s, name in phases if name == "cruise"]
    assert cruises[0][1] == 50
    assert cruises[1][0] == 70


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        (make_log(format_row=lambda s, v: f"{s + 1_800_000_000},{v}"), "from the start of the recording"),
        ("time,speed\n2027-01-04T10:00:00,0", "line 2: .* seconds from its start"),
        ("time,speed\n0,0\n1,fast", "line 3: 'fast' is not a speed"),
        ('time,speed\n0,0\n"1,000",9\n5,0\n2,0', "line 3: '1,000' may mean 1000 or 1;"),
        ("time,speed,note\n1,0\n999,9\n1,000,9\n1,001,9\n2,0\n1,002,9", "line 7: line 2 gives another speed"),
        ("time,speed\n", "fewer than two"),
        ("recording_start_s: soon\n" + make_log(), "line 1: 'soon' is not a time"),
        ("recording_start_s:\n" + make_log(), "line 1: '' is not a time"),
        ("recording_start_s: 500\n" + make_log(), "run from -500 to -380 s"),
    ],
)
def test_invalid_log_error_names_the_cause(read_log, text, expected_error):
    with pytest.raises(InputError, match=expected_error):
        read_log(text)


@pytest.fixture(params=["a.csv", "a.speed.csv"])
def path(request, write_wav, tmp_path):
    (tmp_path / request.param).write_text(make_log())
    return write_wav(np.zeros(8000 * 120), "a.wav", 8000)


def test_log_alone_labels_the_phases(path):
    assert [label.name for label in load_labelled_recordings([path])[0].labels] == EXPECTED_PHASES


@pytest.mark.usefixtures("path")
def test_log_replaces_only_the_phases_of_a_track(tmp_path):
    (tmp_path / "a.txt").write_text("0\t120\tcruise\n110\t111\tshout\n")
    *phases, shout = load_labelled_recordings([tmp_path])[0].labels
    assert [label.name for label in phases] == EXPECTED_PHASES
    assert shout == Label(110, 111, "shout")


def make_long_log(format_time, header="time_s;speed_m_s", times_s=range(1101)):
    """Return a log whose ride starts at 980 s, with integer speeds, which do not reveal the decimal mark."""
    return make_log(header, lambda s, _: f"{format_time(s)};{get_speed_m_s(s - 980):.0f}", times_s)


GROUPED_LOGS = {
    "comma": make_long_log("{:,}".format),
    "comma and decimals": make_long_log("{:,.1f}".format),
    "point": make_long_log(lambda s: f"{s:,}".replace(",", ".")),
    "point and decimals": make_long_log(lambda s: f"{s:,}".replace(",", ".") + ",0"),
    "narrow space": make_long_log(lambda s: f"{s:,}".replace(",", "\N{NARROW NO-BREAK SPACE}")),
    "apostrophe": make_long_log(lambda s: f"{s:,}".replace(",", "'")),
    "three decimals after a comma": make_long_log(lambda s: f"{s},000"),
    "three decimals after a point": make_long_log(lambda s: f"{s}.000"),
    "milliseconds": make_long_log(lambda s: f"{s * 1000:,}", "time_ms;speed_m_s"),
    "newest first": make_long_log("{:,}".format, times_s=range(1100, -1, -1)),
    "start line": "recording_start_s: 5,000\n" + make_long_log(lambda s: s + 5000),
    "past midnight": "recording_start_s: 23:50:00\n"
    + make_long_log(lambda s: time.strftime("%H:%M:%S", time.gmtime(s - 600))),
}


@pytest.mark.parametrize("variant", GROUPED_LOGS)
def test_time_notation_does_not_change_phases(read_log, variant):
    assert read_log(GROUPED_LOGS[variant], 1100) == read_log(make_long_log(str), 1100)
