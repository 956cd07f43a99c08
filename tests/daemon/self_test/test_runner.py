from dataclasses import replace

import numpy as np
import pytest
import soxr

from detector.audio.source import PacedSource
from detector.daemon.monitoring.level_floor import LevelFloorMonitor
from detector.daemon.self_test import chirp, model_check, runner
from detector.daemon.service import run_service
from detector.offline import model_check_audio
from detector.offline.simulation import dsp, noise_events
from detector.settings import parser
from detector.settings.detection import DetectionSettings
from detector.settings.loader import Settings
from tests.support import audio
from tests.support.daemon import Daemon
from tests.support.machine import wait_until
from tests.support.microphone import VirtualMicrophone


def wait_for_result(subscriber):
    return wait_until(lambda: subscriber.get_payloads("status")[-1]["self_test"])


@pytest.fixture(scope="module")
def check_result():
    return model_check.run_model_check(audio.load_shipped_model())


def check_settings(check_result, **settings):
    rule = DetectionSettings(**settings).apply_to_rule(audio.load_shipped_model().description.rule)
    return model_check.check_rule(check_result, rule)


def test_shipped_model_passes_check_with_wide_margin(check_result):
    scores = check_result.clear_scores.scores
    background_step_count = int(
        model_check.BACKGROUND_DURATION_S * 16_000 / check_result.clear_scores.description.step_samples
    )
    assert scores[:background_step_count].max() < 0.25
    assert np.count_nonzero(scores[background_step_count:] > 0.8) > 15
    assert check_result.failure_reason is None


@pytest.mark.parametrize(
    "settings",
    [{}, {"threshold": 0.97, "alarm_threshold": 0.9, "level_floor_dbfs": -25}, {"threshold": 0.1, "release": 0.01}],
)
def test_usable_rule_passes_check(check_result, settings):
    assert check_settings(check_result, **settings) is None


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"release": 0.99, "alarm_evidence_s": 10}, "raises no alarm"),
        ({"threshold": 0.999999, "vote_s": 2, "alarm_evidence_s": 1}, "not detected"),
        ({"level_floor_dbfs": -5}, "mutes every shout"),
    ],
)
def test_unusable_rule_fails_check(check_result, settings, reason):
    assert reason in check_settings(check_result, **settings).reason


def test_rule_that_misses_faint_cries_fails_check(check_result):
    faint_scores = check_result.faint_scores
    threshold = faint_scores.description.rule.threshold
    capped_scores = replace(faint_scores, scores=np.minimum(faint_scores.scores, threshold + 0.001))
    failure = check_settings(replace(check_result, faint_scores=capped_scores), threshold=threshold + 0.002)
    assert failure.reason.startswith("0 faint cries")


def test_rule_without_alarm_on_faint_quarrel_fails_check(check_result):
    faint_scores = check_result.faint_scores
    alarm_threshold = faint_scores.description.rule.alarm_threshold
    capped_scores = replace(faint_scores, details=np.minimum(faint_scores.details, alarm_threshold + 0.001))
    failure = check_settings(replace(check_result, faint_scores=capped_scores), alarm_threshold=alarm_threshold + 0.002)
    assert failure.reason == "a faint quarrel raises no alarm"


def test_check_audio_has_the_generator_timing():
    assert model_check.BACKGROUND_DURATION_S == model_check_audio.BACKGROUND_DURATION_S
    assert model_check.VOCALISATION_INTERVAL_S == model_check_audio.VOCALISATION_INTERVAL_S
    assert len(model_check_audio.SOUNDS) == model_check.VOCALISATION_COUNT


def test_check_audio_is_resampled_to_requested_rate():
    duration_s = (
        model_check.BACKGROUND_DURATION_S + model_check.VOCALISATION_COUNT * model_check.VOCALISATION_INTERVAL_S
    )
    assert model_check.load_check_audio(44_100).shape == pytest.approx((duration_s * 44_100, 1), rel=0.01)


@pytest.fixture(scope="module", params=range(5))
def seed(request):
    return request.param


@pytest.fixture(scope="module")
def ride(seed):
    return audio.make_ride(4, seed)


@pytest.fixture(scope="module")
def chirp_mixtures(seed, ride):
    """The ride with a reverberant chirp, at three signal-to-noise ratios."""
    impulse_response = noise_events.synthesise_impulse_response(np.random.default_rng(seed))
    padded = np.pad(chirp.generate_chirp(16_000), (0, 4000))
    reverberant = dsp.apply_filter(padded, dsp.make_slope_db(0), impulse_response)
    return [audio.mix_at_times(ride, reverberant, 2, snr_db=snr_db) for snr_db in (0, 15, 30)]


def test_reverberant_chirp_is_detected(ride, chirp_mixtures):
    for mixture in chirp_mixtures:
        assert chirp.compute_chirp_correlation(np.column_stack([ride, mixture]), 16_000) > chirp.MIN_CORRELATION


def test_chirp_raises_no_alert(chirp_mixtures):
    for mixture in chirp_mixtures:
        assert not audio.detect_alert_times_s(mixture)


def test_other_audio_does_not_match_the_chirp(seed, ride):
    for samples in (ride, audio.mix_at_times(ride, audio.make_scream(seed), 2), ride * 0, ride[:10]):
        assert chirp.compute_chirp_correlation(samples[:, None], 16_000) < chirp.MIN_CORRELATION


def test_request_sends_one_flagged_test_event(enter_context, tmp_path, broker, subscriber, write_wav):
    daemon = enter_context(Daemon(tmp_path, "--input", write_wav(audio.make_ride(60)), "--broker", broker.url))
    subscriber.wait_for_message("status", state="online")
    for request_id in ("first", "rate-limited"):
        subscriber.publish("metro/T1/2/self_test", {"id": request_id})
    result = wait_for_result(subscriber)
    assert result["id"] == "first"
    assert result["passed"] is True
    assert result["microphone"] == "skipped"
    shouts = subscriber.get_payloads("shout")
    assert [shout["state"] for shout in shouts] == ["start", "end"]
    assert [shout["number"] for shout in shouts] == [1, 2]
    assert {shout["id"] for shout in shouts} == {result["event"]}
    assert {shout["test"] for shout in shouts} == {True}
    assert daemon.read_metric("events_total") == 0


@pytest.mark.parametrize(
    ("loudspeaker", "is_audible", "detail"),
    [("pulse", True, ""), ("pulse", False, "not heard by main"), ("absent", False, "no device 'absent'")],
)
def test_microphone_must_capture_the_chirp(
    enter_context, tmp_path, broker, subscriber, write_wav, loudspeaker, is_audible, detail
):
    sound_server = enter_context(VirtualMicrophone())
    path = write_wav(soxr.resample(audio.make_ride(60), 16_000, 48_000), rate_hz=48_000)
    sound_server.play(path)
    environment = sound_server.environment | {"SHOUT_DETECTOR_SELF_TEST_LOUDSPEAKER": loudspeaker}
    input_name = "pulse" if is_audible else path
    enter_context(Daemon(tmp_path, "--input", input_name, "--broker", broker.url, environment=environment))
    subscriber.wait_for_message("status", state="online")
    subscriber.publish("metro/T1/2/self_test", {})
    result = wait_for_result(subscriber)
    assert result["passed"] == is_audible
    assert result["model"] == "passed"
    assert detail in result["detail"]
    assert ("self_test_failed" in subscriber.get_status_summary()) != is_audible
    assert not subscriber.get_payloads("shout", test=False)


@pytest.fixture
def run_scheduled_test(tmp_path, broker, subscriber, monkeypatch):
    """A function that runs a box on `samples` until it reports a self-test, and returns the result."""
    monkeypatch.setattr(runner, "POLL_INTERVAL_S", 0.01)

    def get_results():
        return [status["self_test"] for status in subscriber.get_payloads("status") if status["self_test"]]

    def should_stop():
        if subscriber.get_payloads("status"):  # the microphone's health is known
            monkeypatch.setattr(runner, "INITIAL_DELAY_S", 0)
        return bool(get_results())

    def run_box(samples, **document):
        document |= {"broker": broker.url, "metrics": "off", "state_dir": tmp_path, "self_test": {"every_hours": 24}}
        source = PacedSource(iter(np.split(samples[:, None], 300)), 16_000)
        assert run_service(parser.parse_document(Settings, document), {"default": source}, should_stop)
        return get_results()[0]

    return run_box


def test_scheduled_test_runs_without_a_request(run_scheduled_test, subscriber):
    assert run_scheduled_test(audio.make_ride(30))["id"] == "scheduled"
    assert len(subscriber.get_payloads("shout", state="start")) == 1


def test_floor_above_live_input_fails_self_test(run_scheduled_test, monkeypatch):
    monkeypatch.setattr(LevelFloorMonitor, "problems", {"level_floor_too_high": "the floor is too high"})
    assert "mutes the live input" in run_scheduled_test(audio.make_ride(30))["detail"]


@pytest.mark.slow
def test_deaf_box_fails_its_self_test(run_scheduled_test):
    result = run_scheduled_test(np.zeros(30 * 16_000, np.float32), detection={"level_floor_dbfs": 0})
    assert not result["passed"]
    assert (result["model"], result["microphone"]) == ("failed", "failed")
