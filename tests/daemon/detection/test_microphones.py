"""Several microphones in one box."""

from dataclasses import astuple, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detector.core.pipeline import Pipeline
from detector.core.shout_tracker import Shout
from detector.daemon.detection.event_merger import EventMerger, TimedEvent
from tests.support import audio
from tests.support.daemon import Scenario
from tests.support.machine import wait_until
from tests.support.microphone import VirtualMicrophone

RIDES = [audio.mix_at_times(audio.make_ride(6, seed), audio.make_scream(), seed) for seed in (1, 2, 3)]


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 30_000), st.booleans()), max_size=25))
def test_batched_microphones_match_separate_processing(operations):
    model = audio.load_shipped_model()
    pipeline = Pipeline(model.create_stream(3), model.description.rule)
    remaining = [RIDES[0][:, None], np.column_stack([RIDES[1], -RIDES[1]]), RIDES[2][:, None]]
    events = []
    for microphone, sample_count, should_process in [*operations, *((index, 10**6, index == 2) for index in range(3))]:
        pipeline.feed_audio(microphone, remaining[microphone][:sample_count])
        remaining[microphone] = remaining[microphone][sample_count:]
        events += pipeline.process_pending_audio() if should_process else []
    for microphone, ride in enumerate(RIDES):
        actual = [event for index, event in events if index == microphone] + pipeline.interrupt(microphone)
        expected = audio.detect_events(ride)
        assert any(isinstance(event, Shout) for event in expected)
        assert [astuple(event) for event in actual] == [
            tuple(pytest.approx(field, abs=1e-3) for field in astuple(event)) for event in expected
        ]


def make_shout(microphone, state, time_s, start_s, end_s, level_dbfs, severity="notice", **fields):
    """Return an event at one sample per second. Each microphone's sample count has a different offset."""
    offset = 1000 * microphone
    alarm_sample = time_s + offset if severity == "alarm" else None
    shout = Shout(state, time_s + offset, start_s + offset, 0, end_s + offset, 0.9, level_dbfs, alarm_sample, **fields)
    return TimedEvent(microphone, shout, time_s)


@pytest.fixture
def reports_by_batch():
    merger = EventMerger(["a", "b", "c"], 1)
    batches = [
        [make_shout(0, "start", 11, 10, 11, -30), make_shout(1, "start", 11, 10, 11, -20)],
        [make_shout(2, "start", 12, 11, 12, -40)],
        [make_shout(2, "update", 12.5, 11, 12, -10, "alarm")],
        [make_shout(0, "end", 13, 10, 11, -30), make_shout(1, "end", 13, 10, 11, -20)],
        [make_shout(2, "end", 19, 11, 15, -10, "alarm"), make_shout(0, "start", 20, 19, 20, -50)],
    ]
    return [[report.event for report in merger.push(shouts)] for shouts in batches]


@pytest.mark.parametrize(
    ("field", "expected"),
    [
        ("event_number", [[1], [], [1], [], [1, 2]]),
        ("state", [["start"], [], ["update"], [], ["end", "start"]]),
        ("severity", [["notice"], [], ["alarm"], [], ["alarm", "notice"]]),
        ("microphone", [["b"], [], ["c"], [], ["c", "a"]]),
        ("duration_s", [[1], [], [2], [], [5, 1]]),
    ],
)
def test_overlapping_shouts_merge_into_one_event(reports_by_batch, field, expected):
    assert [[getattr(report, field) for report in reports] for reports in reports_by_batch] == expected


@pytest.mark.parametrize("failed_microphone", [0, 1])
def test_merged_event_is_interrupted_only_by_its_last_microphone(failed_microphone):
    merger = EventMerger(["a", "b"], 1)
    merger.push([make_shout(index, "start", 11, 10, 11, -20) for index in range(2)])
    ends = [make_shout(index, "end", 12 + index, 10, 11, -20) for index in range(2)]
    ends[failed_microphone] = replace(ends[failed_microphone], is_interrupted=True)
    assert merger.push(ends)[-1].event.is_interrupted == (failed_microphone == 1)


def test_merged_event_combines_details_of_all_microphones():
    merger = EventMerger(["a", "b"], 1)
    merger.push([make_shout(0, "start", 11, 10, 11, -20, amid=("singing",))])
    scream = make_shout(1, "start", 13, 12, 13, -30, "alarm", sound="scream", amid=("baby",))
    (report,) = merger.push([replace(scream, recent_scores=(0.1, 0.9))])
    assert report.event.sound == "scream"
    assert report.event.amid == ("baby", "singing")
    assert report.event.alarm_after_s == 3
    assert report.event.scores == (0.1, 0.9)


@pytest.fixture(scope="module")
def four_microphone_subscriber(tmp_path_factory):
    """The subscriber of a daemon with a stereo device and a mono file, after both have carried the same scream."""
    ride = audio.make_ride(30)
    near, far = (audio.mix_at_times(ride, audio.make_scream(), 5, snr_db=snr_db) for snr_db in (25, 15))
    with Scenario(tmp_path_factory.mktemp("microphones")) as scenario:
        microphone = scenario.enter_context(VirtualMicrophone(channels=2))
        far_path = scenario.write_wav(far, "far.wav")
        (scenario.directory / "box.yaml").write_text(
            "input: pulse\nmicrophones:\n- {name: dead, channel: 1}\n- {name: near, channel: 2}\n"
            f"- {{name: far, input: {far_path}, channel: 1}}\n- {{name: absent, input: far.wav, channel: 2}}\n"
        )
        daemon = scenario.start_daemon("--config", "box.yaml", environment=microphone.environment)
        wait_until(lambda: daemon.read_metric("audio_heard_seconds_total"))
        microphone.play(scenario.write_wav(np.column_stack([ride * 0, near])))
        scenario.subscriber.wait_for_message("shout", state="end")
        yield scenario.subscriber


def test_two_inputs_yield_one_event_naming_the_loudest(four_microphone_subscriber):
    assert four_microphone_subscriber.get_payloads("shout", state="end")[0]["microphone"] == "near"
    assert len(four_microphone_subscriber.get_payloads("shout", state="start")) == 1


def test_each_microphone_reports_its_health(four_microphone_subscriber):
    status = four_microphone_subscriber.get_payloads("status")[-1]
    problems = {microphone["name"]: microphone["problem"] for microphone in status["microphones"]}
    assert problems == {"dead": "microphone_silent", "near": None, "far": None, "absent": "microphone_stalled"}
    assert status["problems"][1]["detail"].startswith("absent: ")
    assert "has only 1 channels" in status["problems"][1]["detail"]
