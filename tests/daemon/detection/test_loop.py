"""The detection loop in this process, on scripted blocks."""

import itertools
import json
import time
from dataclasses import replace
from datetime import datetime
from functools import cache

import numpy as np
import pytest

from detector.audio.source import Block
from detector.core.pipeline import Pipeline
from detector.core.shout_tracker import Shout
from detector.daemon.detection.audio_input import AudioInput
from detector.daemon.detection.loop import DetectionLoop
from detector.daemon.monitoring.metrics import Metrics
from detector.daemon.service import run_service
from detector.error_boundary import ErrorBoundary
from detector.offline.corpus import Corpus
from detector.settings.loader import Settings
from detector.settings.microphones import MicrophoneSettings
from tests.support import audio
from tests.support.contract import validate_payload
from tests.support.machine import require_corpus


class ScriptedSource:
    problem = None

    def __init__(self, blocks):
        self._blocks = iter(blocks)

    def read(self, timeout_s):
        if block := next(self._blocks, None):
            return block
        raise EOFError


def split_into_blocks(samples, start_time=1000.0, block_s=0.04, follows_gap=False):
    """Yield the blocks of a capture that begins at the monotonic time `start_time`."""
    for index, chunk in enumerate(np.split(samples[:, None], round(len(samples) / 16_000 / block_s))):
        yield Block(chunk, 16_000, start_time + (index + 1) * block_s, follows_gap and not index)


@pytest.fixture
def detect_shouts(capfd):
    def run_on_blocks(*block_sequences):
        source = ScriptedSource(itertools.chain(*block_sequences))
        assert run_service(Settings(metrics="off"), {"default": source}, lambda: False)
        messages = [json.loads(line) for line in capfd.readouterr().out.splitlines()]
        for message in messages:
            validate_payload(message.pop("topic"), message)
        return [message for message in messages if message["type"] == "shout"]

    return run_on_blocks


def parse_time(message):
    return datetime.fromisoformat(message["time"]).timestamp()


def test_alert_time_is_the_capture_time(detect_shouts, one_scream):
    start_unix_s = time.time() - 100
    start = detect_shouts(split_into_blocks(one_scream, time.monotonic() - 100, 0.1))[0]
    assert parse_time(start) - start_unix_s == pytest.approx(audio.detect_alert_times_s(one_scream)[0], abs=0.1)


def test_long_gap_separates_events(detect_shouts, one_scream):
    now = time.monotonic()
    shouts = detect_shouts(
        split_into_blocks(one_scream, now, 0.1), split_into_blocks(one_scream, now + 15, 0.1, follows_gap=True)
    )
    assert [shout["state"] for shout in shouts] == ["start", "end", "start", "end"]
    assert shouts[0]["id"] == shouts[1]["id"] != shouts[2]["id"] == shouts[3]["id"]


def test_backward_clock_step_changes_only_timestamps(detect_shouts, one_scream, monkeypatch):
    expected = detect_shouts(split_into_blocks(one_scream, time.monotonic(), 0.1))
    get_real_time = time.time

    def generate_blocks_with_clock_step():
        for index, block in enumerate(split_into_blocks(one_scream, time.monotonic(), 0.1)):
            if index == 30:
                monkeypatch.setattr(time, "time", lambda: get_real_time() - 86_400)
            yield block

    start, end = detect_shouts(generate_blocks_with_clock_step())
    assert parse_time(end) < parse_time(start) - 86_000
    assert start["seq"] < end["seq"]
    assert end["duration_s"] == expected[-1]["duration_s"]
    assert end["late"] is False


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, -3e38])
def test_invalid_samples_do_not_block_detection(detect_shouts, one_scream, invalid_value):
    corrupted = one_scream.copy()
    corrupted[[0, 5000, 5001, 27_000]] = invalid_value
    shouts = detect_shouts(split_into_blocks(corrupted, time.monotonic(), 0.1))
    assert [shout["state"] for shout in shouts] == ["start", "end"]


RIDE = audio.mix_at_times(audio.make_ride(20), audio.make_scream(), 2, 4, 6, 8, 10, 12)
RULE = replace(audio.load_shipped_model().description.rule, alarm_threshold=None, alarm_evidence_s=4.0)


class RecordingListener:
    def __init__(self):
        self.problems = {}
        self.shouts = []

    def handle_events(self, events):
        self.shouts += [timed for timed in events if isinstance(timed.event, Shout)]

    def handle_health(self, now, microphones, problems):
        self.problems |= microphones[0].problems


class FakeClock:
    """Advances only in `sleep`, so that minutes of live audio take no real time."""

    def __init__(self):
        self.now = 1000.0
        self.wake_count = 0

    def monotonic(self):
        return self.now

    def sleep(self, duration_s):
        self.now += duration_s
        self.wake_count += duration_s > 0


class SimulatedBox:
    """Runs the loop on a FakeClock, and acts as a source whose blocks arrive at their `captured_at`."""

    problem = None

    def __init__(self, monkeypatch, rule=RULE):
        self.clock = FakeClock()
        self.listener = RecordingListener()
        self.latencies_s = []
        for module in ("loop", "audio_input"):
            monkeypatch.setattr(f"detector.daemon.detection.{module}.time", self.clock)
        pipeline = Pipeline(audio.load_shipped_model().create_stream(), rule)
        inputs = [AudioInput("default", self, Settings())]
        self.loop = DetectionLoop(inputs, pipeline, self.listener, Metrics(), ErrorBoundary())

    def run(self, blocks):
        """Return (state, severity) for each shout event."""
        self._blocks = iter(blocks)
        self._next_block = next(self._blocks)
        self.loop.run(MicrophoneSettings(), self._record_latencies)
        return [(timed.event.state, timed.event.severity) for timed in self.listener.shouts]

    def _record_latencies(self):
        new_shouts = self.listener.shouts[len(self.latencies_s) :]
        self.latencies_s += [self._read_at - timed.captured_at for timed in new_shouts]

    def read(self, timeout_s):
        if self._next_block is None:
            raise EOFError
        self.clock.sleep(min(max(self._next_block.captured_at - self.clock.now, 0), timeout_s))
        self._read_at = self.clock.now
        if self._next_block.captured_at > self.clock.now:
            return None
        block, self._next_block = self._next_block, next(self._blocks, None)
        return block


@pytest.fixture
def box(monkeypatch):
    return SimulatedBox(monkeypatch)


def assert_single_alarm(shouts):
    assert [state for state, _ in shouts if state != "update"] == ["start", "end"]
    assert shouts[-1] == ("end", "alarm")


@pytest.mark.parametrize("block_s", [0.04, 2, 2.5, 10])
def test_any_block_duration_yields_one_alarm(box, block_s):
    assert_single_alarm(box.run(split_into_blocks(RIDE, block_s=block_s)))
    assert block_s > 3 or not box.listener.problems


def test_late_blocks_do_not_split_the_event(box):
    def delay_block(block):
        return replace(block, captured_at=1009.0) if 1004.5 < block.captured_at < 1009 else block

    assert_single_alarm(box.run(map(delay_block, split_into_blocks(RIDE))))
    assert list(box.listener.problems) == ["microphone_stalled"]


@pytest.mark.parametrize("is_loss_flagged", [True, False])
def test_short_gaps_are_reported_without_losing_the_alarm(box, is_loss_flagged):
    blocks = list(split_into_blocks(np.concatenate([RIDE, audio.make_ride(30)])))
    for index in range(50, len(blocks), 50):
        blocks[index] = replace(blocks[index], follows_gap=is_loss_flagged, lost_s=0.24 * is_loss_flagged)
    assert_single_alarm(box.run(block for index, block in enumerate(blocks) if index % 50 < 44))
    assert list(box.listener.problems) == ["microphone_gaps"]


@pytest.fixture(scope="module")
def box_after_outage():
    """A box whose input was interrupted for 17 s during an event."""
    blocks = list(split_into_blocks(np.tile(RIDE, 3)))
    with pytest.MonkeyPatch.context() as monkeypatch:
        box = SimulatedBox(monkeypatch)
        box.run([*blocks[:75], replace(blocks[500], follows_gap=True), *blocks[501:]])
    return box


def test_event_ends_during_a_long_outage(box_after_outage):
    events = [timed.event for timed in box_after_outage.listener.shouts[:2]]
    assert [event.state for event in events] == ["start", "end"]
    assert [event.severity for event in events] == ["notice", "notice"]
    assert box_after_outage.latencies_s[1] < 7


def test_only_the_end_at_an_outage_is_interrupted(box_after_outage):
    ends = [timed for timed in box_after_outage.listener.shouts if timed.event.state == "end"]
    assert [timed.is_interrupted for timed in ends[:2]] == [True, False]


def test_single_outage_is_not_reported_as_gaps(box_after_outage):
    assert list(box_after_outage.listener.problems) == ["microphone_stalled"]


@pytest.fixture(scope="module")
def mostly_idle_box():
    """A box that has processed 40 s with four isolated screams."""
    ride = audio.mix_at_times(audio.make_ride(40), audio.make_scream(), 2, 11.05, 20.1, 29.15)
    with pytest.MonkeyPatch.context() as monkeypatch:
        box = SimulatedBox(monkeypatch)
        box.run(split_into_blocks(ride))
    return box


def test_idle_loop_wakes_under_ten_times_per_second(mostly_idle_box):
    assert mostly_idle_box.clock.wake_count < 40 * 10


def test_idle_sleep_adds_little_alert_latency(mostly_idle_box):
    pairs = zip(mostly_idle_box.latencies_s, mostly_idle_box.listener.shouts, strict=True)
    latencies_s = [latency_s for latency_s, timed in pairs if timed.event.at_sample == timed.event.alert_sample]
    assert len(latencies_s) == 4
    assert max(latencies_s) < 0.13


def test_shout_includes_30_seconds_of_scores(box):
    box.run(split_into_blocks(audio.mix_at_times(audio.make_ride(40), audio.make_scream(), 2, 25, 35)))
    first, *_, last = (timed for timed in box.listener.shouts if timed.event.state == "start")
    assert len(first.recent_scores) == 5
    scores = last.recent_scores
    assert len(scores) == 60
    assert scores[-1] > 0.9
    assert max(scores[39:42]) > 0.9
    assert max(scores[:35]) < 0.5


def test_reconfiguration_applies_to_the_open_event(box):
    completions = []

    def generate_blocks_with_reconfiguration():
        for index, block in enumerate(split_into_blocks(RIDE)):
            if index == 80:
                rules = [replace(RULE, alarm_evidence_s=100)]
                completions.append(box.loop.reconfigure(rules, audio.load_shipped_model().create_stream()))
            yield block

    shouts = box.run(generate_blocks_with_reconfiguration())
    assert [shout for shout in shouts if shout[0] != "update"] == [("start", "notice"), ("end", "notice")]
    assert completions[0].result(timeout=0) is None


def test_reconfiguration_rejects_wrong_rule_count(box):
    with pytest.raises(ValueError, match="each of 1"):
        box.loop.reconfigure([RULE, RULE])


def test_tap_receives_all_preprocessed_audio(box):
    chunks = []
    with box.loop.tap_audio(lambda _, samples: chunks.append(samples)):
        box.run(split_into_blocks(RIDE))
    np.testing.assert_array_equal(np.concatenate(chunks)[:, 0], RIDE - RIDE[0])


@cache
def mix_real_screams():
    """Return a real ride with six real screams, two seconds apart."""
    corpus = Corpus.open(require_corpus("dev"))
    ride = 0.1 * np.concatenate(audio.load_real_clips("ride", "webrides"))[: 40 * 16_000]
    screams = (corpus.load_audio(clip)[:20_000] for clip in corpus.select_clips(["scream"])[::2])
    detected = (
        scream for scream in screams if audio.detect_alert_times_s(audio.mix_at_times(ride[:80_000], scream, 2))
    )
    for index, scream in enumerate(itertools.islice(detected, 6)):
        ride = audio.mix_at_times(ride, scream, 10 + 2 * index)
    return ride


def insert_gaps(blocks):
    for index, block in enumerate(blocks):
        if index % 50 < 44:
            yield replace(block, follows_gap=index % 50 == 0)


def add_noise_channel(blocks):
    rng = np.random.default_rng(0)
    for block in blocks:
        noise = rng.normal(0, 0.2, block.samples.shape).astype(np.float32)
        yield replace(block, samples=np.hstack([noise, block.samples]))


DEGRADATIONS = {
    "blocks of two seconds": lambda samples: split_into_blocks(samples, block_s=2),
    "0.24 s lost in every 2 s": lambda samples: insert_gaps(split_into_blocks(samples)),
    "a channel of noise": lambda samples: add_noise_channel(split_into_blocks(samples)),
    "a huge first sample": lambda samples: split_into_blocks(np.concatenate([np.float32([1e7]), samples[1:]])),
}


@pytest.mark.parametrize("degradation", DEGRADATIONS)
def test_degraded_real_screams_yield_exactly_one_alarm(monkeypatch, degradation):
    box = SimulatedBox(monkeypatch, audio.load_shipped_model().description.rule)
    assert box.run(DEGRADATIONS[degradation](mix_real_screams())).count(("end", "alarm")) == 1
