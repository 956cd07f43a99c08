"""Accuracy floors for the shipped model at its defaults, on real audio that it was not trained on.

The samples are large enough to catch a regression, but too small to quote. Each limit has a small margin.
"""

import numpy as np
import pytest
import soundfile

from detector import Detector, scan
from detector.offline.corpus import Corpus
from detector.offline.evaluation.frame_metrics import compute_phase_metrics
from detector.offline.evaluation.recall_estimation import RecallEstimator, load_vocalisations
from detector.offline.evaluation.score_traces import trace_recordings
from detector.offline.labels import load_labelled_recordings
from detector.offline.simulation import continuous_sources, dsp
from detector.offline.simulation.mixing import apply_reverb, mix_at_snr
from detector.offline.simulation.scenario import simulate_scenario
from tests.support import audio
from tests.support.machine import require_corpus

# Real screams and shouts, mixed into real rides
MIN_MIXED_RECALL = 0.54
MIN_QUARREL_ALARM_FRACTION = 0.8
MAX_MEDIAN_DELAY_S = 0.45
# Real speech and train sounds, mixed into 13 minutes of real rides
MAX_MIXED_FALSE_ALERT_COUNT = 3
MAX_MIXED_FALSE_ALARM_COUNT = 0
# Real recordings, unmixed
MIN_UNMIXED_RECALL = 0.48
MIN_UNMIXED_ALARM_FRACTION = 0.085  # the recordings are trimmed, so the severity network has no lead-in
MAX_UNMIXED_FALSE_ALERT_FRACTION = 0.2
MAX_UNMIXED_FALSE_ALARM_COUNT = 4
MIN_PHASE_ACCURACY = 0.85
MAX_WRONG_PHASE_FRACTION = 0.1
MAX_CRUISE_AT_REST_FRACTION = 0.4  # of recordings of babble and of stationary trains
# Real screams, overlapped and mixed into real rides
MIN_PANIC_ALARM_FRACTION = 0.75

NEGATIVE_LABELS = ("speech", "announcement", "squeal", "chime", "door", "compressor")
NEGATIVE_INTERVAL_S = 4
NEGATIVE_SNR_DB = 12
NEGATIVE_VOICE_LABELS = ("baby", "children", "crowd", "laugh", "talk")


@pytest.fixture(scope="module")
def dev_corpus():
    return Corpus.open(require_corpus("dev"))


def filter_shouts(events):
    return [event for event in events if event.type == "shout"]


@pytest.fixture(scope="module")
def recall_estimate(dev_corpus):
    model = audio.load_shipped_model()
    rides = load_labelled_recordings([dev_corpus.directory / "ride"], allow_unlabelled=True)
    rule = model.description.rule
    estimator = RecallEstimator(trace_recordings(rides, model, rule), model, load_vocalisations(dev_corpus))
    return estimator.estimate_recall(rule)


def test_mixed_recall_reaches_floor(recall_estimate):
    assert recall_estimate.detected_count / recall_estimate.vocalisation_count >= MIN_MIXED_RECALL


def test_quarrel_alarm_fraction_reaches_floor(recall_estimate):
    assert recall_estimate.alarm_count / recall_estimate.quarrel_count >= MIN_QUARREL_ALARM_FRACTION


def test_median_delay_is_within_limit(recall_estimate):
    assert recall_estimate.delay_median_s <= MAX_MEDIAN_DELAY_S


def test_mixed_false_positives_are_within_limits(dev_corpus):
    rng = np.random.default_rng(0)
    events = []
    for ride in dev_corpus.get_recordings("ride"):
        impulse_response = dsp.choose_random(rng, dev_corpus.get_recordings("rir"))
        for start_s in range(2, len(ride) // dsp.RATE_HZ - NEGATIVE_INTERVAL_S, NEGATIVE_INTERVAL_S):
            recording = dsp.choose_random(rng, dev_corpus.get_recordings(dsp.choose_random(rng, NEGATIVE_LABELS)))
            sound = dsp.crop_random(rng, recording, NEGATIVE_INTERVAL_S)
            mix_at_snr(ride, apply_reverb(sound, impulse_response), start_s, NEGATIVE_SNR_DB)
        detector = Detector(dsp.RATE_HZ)
        events += filter_shouts(detector.push(0.1 * ride) + detector.flush())
    severities = [event.severity for event in events if event.state == "end"]
    assert len(severities) <= MAX_MIXED_FALSE_ALERT_COUNT
    assert severities.count("alarm") <= MAX_MIXED_FALSE_ALARM_COUNT


def scan_unmixed_recordings(*labels):
    """Return the set of severities for each unmixed recording with one of `labels`."""
    paths = [path for label in labels for path in sorted(require_corpus("wild").glob(f"{label}/*.opus"))]
    return [{shout.severity for shout in filter_shouts(scan(path))} for path in paths]


def test_unmixed_recall_reaches_floor():
    severity_sets = scan_unmixed_recordings("scream")
    assert sum(map(bool, severity_sets)) / len(severity_sets) >= MIN_UNMIXED_RECALL
    assert np.mean(["alarm" in severities for severities in severity_sets]) >= MIN_UNMIXED_ALARM_FRACTION


def test_unmixed_false_positives_are_within_limits():
    severity_sets = scan_unmixed_recordings(*NEGATIVE_VOICE_LABELS)
    assert sum(map(bool, severity_sets)) / len(severity_sets) <= MAX_UNMIXED_FALSE_ALERT_FRACTION
    assert sum("alarm" in severities for severities in severity_sets) <= MAX_UNMIXED_FALSE_ALARM_COUNT


@pytest.mark.parametrize("voice_count", [6, 20])
def test_panic_alarm_fraction_reaches_floor(dev_corpus, voice_count):
    rng, alarms = np.random.default_rng(0), []
    screams, impulse_responses = (list(dev_corpus.get_recordings(label)) for label in ("scream", "rir"))
    for ride in list(dev_corpus.get_recordings("ride")) * 3:
        panic = np.zeros(dsp.seconds_to_samples(10), np.float32)
        for scream in (dsp.normalise_rms(dsp.choose_random(rng, screams)) for _ in range(voice_count)):
            period = len(scream) + dsp.seconds_to_samples(0.5)
            for start_sample in range(int(rng.integers(period)), len(panic), period):
                dsp.add_at(panic, scream, start_sample)
        samples = dsp.crop_or_loop(rng, ride, dsp.seconds_to_samples(20)).copy()
        mix_at_snr(samples, apply_reverb(panic, dsp.choose_random(rng, impulse_responses)), 8, 18)
        shouts = filter_shouts(Detector(dsp.RATE_HZ).push(dsp.normalise_peak(samples)))
        alarms.append(any(shout.severity == "alarm" for shout in shouts))
    assert np.mean(alarms) >= MIN_PANIC_ALARM_FRACTION


@pytest.fixture(scope="module")
def phase_metrics():
    model = audio.load_shipped_model()
    track_paths = [*require_corpus("dev").glob("ride/*.txt"), *require_corpus("wild").glob("transport/*.txt")]
    rides = load_labelled_recordings([path.with_suffix(".opus") for path in track_paths])
    return compute_phase_metrics(trace_recordings(rides, model, model.description.rule))


def test_phase_accuracy_reaches_floor(phase_metrics):
    assert phase_metrics.accuracy >= MIN_PHASE_ACCURACY


def test_wrong_phase_fraction_is_within_limit(phase_metrics):
    confusion_s = np.array(list(phase_metrics.confusion_s.values()))
    unknown_fraction = confusion_s[:, -1].sum() / confusion_s.sum()
    assert 1 - phase_metrics.accuracy - unknown_fraction <= MAX_WRONG_PHASE_FRACTION


def detect_phases(samples):
    return [event.state for event in Detector(rate_hz=dsp.RATE_HZ).push(samples) if event.type == "environment"]


@pytest.mark.parametrize("gain", [1, 0.03])
def test_start_at_rest_is_seldom_cruise(dev_corpus, gain):
    recordings = [*dev_corpus.get_recordings("babble"), *dev_corpus.get_recordings("standby")]
    starts = [np.pad(samples, (0, 15 * dsp.RATE_HZ), "reflect")[: 15 * dsp.RATE_HZ] for samples in recordings]
    assert np.mean(["cruise" in detect_phases(gain * samples) for samples in starts]) <= MAX_CRUISE_AT_REST_FRACTION


def test_screams_do_not_change_phase(dev_corpus):
    screams = dev_corpus.get_recordings("scream")
    track_paths = [path for path in require_corpus("wild").glob("transport/*.txt") if "cruise" in path.read_text()]
    assert track_paths
    for track_path in track_paths:
        ride = soundfile.read(track_path.with_suffix(".opus"), frames=dsp.seconds_to_samples(40), dtype="float32")[0]
        ride_with_screams = ride.copy()
        for index, start_s in enumerate(range(20, 36, 2)):
            mix_at_snr(ride_with_screams, screams[index * 9][: dsp.seconds_to_samples(2)], start_s, 15)
        assert detect_phases(ride) == ["cruise"]
        assert detect_phases(ride_with_screams) == ["cruise"]


@pytest.mark.slow
@pytest.mark.parametrize("source", continuous_sources.SOURCES)
def test_simulated_continuous_source_raises_no_alarm(source):
    samples = simulate_scenario(0, 60, first_shout_s=None, amid=source).audio
    assert "alarm" not in {shout.severity for shout in filter_shouts(Detector(rate_hz=dsp.RATE_HZ).push(samples))}
