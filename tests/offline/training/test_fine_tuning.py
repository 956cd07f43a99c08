import numpy as np
import pytest
import soundfile
import torch

from detector import Detector
from detector.cli import main
from detector.core.features import MfccFramer
from detector.model import Model
from detector.offline.training import export, template_fitting
from detector.offline.training.suppressor import Suppressor
from detector.offline.training.template_fitting import ShoutGuard, Steps
from tests.support import audio

pytestmark = pytest.mark.slow

JINGLE_SEED, SECOND_JINGLE_SEED = 1, 2


def make_jingle_ride(jingle_seed, ride_seed):
    """The jingle is a synthetic scream, so that the shipped model gives an alert for it."""
    return audio.mix_at_times(audio.make_ride(16, seed=ride_seed), audio.make_scream(jingle_seed), 3, 11, snr_db=20)


def count_shouts(samples, model_path=None):
    detector = Detector(audio.RATE_HZ, model=model_path)
    return sum(event.type == "shout" and event.state == "start" for event in detector.push(samples))


def compute_scores(samples, model):
    stream = model.create_stream()
    return stream.compute_scores(MfccFramer(stream.features).push(samples)[None, :1400]).voice[0, :, 0]


def fine_tune(directory, name, samples, track, base="shipped"):
    soundfile.write(directory / f"{name}.wav", samples, audio.RATE_HZ)
    (directory / f"{name}.txt").write_text(track)
    output_path = directory / f"{name}.onnx"
    options = ["--output", output_path, "--work-dir", directory / "work", "--steps", 2]
    assert main(["train", "--from", str(base), *map(str, [directory / f"{name}.wav", *options])]) == 0
    return output_path


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("line")


@pytest.fixture(scope="module")
def model_path(directory):
    return fine_tune(directory, "line", make_jingle_ride(JINGLE_SEED, 0), "0\t16\tcruise\n")


def test_jingle_gives_no_alert_in_another_ride(model_path):
    ride = make_jingle_ride(JINGLE_SEED, 5)
    assert count_shouts(ride) > 0
    assert count_shouts(ride, model_path) == 0


def test_other_scream_still_gives_an_alert(model_path):
    assert count_shouts(make_jingle_ride(SECOND_JINGLE_SEED, 5), model_path) > 0


@pytest.mark.parametrize("seed", range(1, 5))
def test_fine_tuning_never_raises_the_shout_score(model_path, seed):
    ride = make_jingle_ride(seed, 10 + seed)
    assert (compute_scores(ride, Model(model_path)) <= compute_scores(ride, audio.load_shipped_model()) + 1e-5).all()


def test_second_fine_tuning_keeps_earlier_templates(directory, model_path):
    path = fine_tune(directory, "second", make_jingle_ride(SECOND_JINGLE_SEED, 1), "", model_path)
    assert Model(path).description.version.endswith("+line+second")
    assert [count_shouts(make_jingle_ride(seed, 6), path) for seed in (JINGLE_SEED, SECOND_JINGLE_SEED)] == [0, 0]


def test_sound_labelled_as_shout_once_is_not_suppressed(directory, model_path):
    ride = make_jingle_ride(SECOND_JINGLE_SEED, 1)
    path = fine_tune(directory, "ambiguous", ride, "3\t5\tscream\n", model_path)
    assert count_shouts(ride[: 8 * audio.RATE_HZ], path) == 1


def test_recording_without_false_alert_adds_no_suppressor(directory):
    path = fine_tune(directory, "clean", audio.make_ride(4), "")
    assert export.restore_detector(path)[0].step.suppressor is None


def test_guard_rejects_templates_that_hide_a_shout_together():
    first, second = torch.eye(2)
    step_count = template_fitting.PROTECTED_STEP_COUNT
    shout = Steps(torch.stack([first, second] * step_count), torch.full((2 * step_count,), 5.0))
    guard = ShoutGuard(Suppressor(0, 2), [shout], min_log_odds=2.5)
    assert [guard.try_template(first), guard.try_template(second)] == [True, False]


def test_template_count_is_bounded():
    vectors = torch.eye(2 * template_fitting.MAX_TEMPLATE_COUNT).repeat(3, 1)
    templates = list(template_fitting._select_templates(vectors, ShoutGuard(Suppressor(0, 1), [], 0)))
    assert len(np.unique(torch.stack(templates).argmax(1))) == template_fitting.MAX_TEMPLATE_COUNT


def test_invalid_label_stops_fine_tuning_before_any_output(run_cli, write_wav, tmp_path):
    path = write_wav(audio.make_ride(3))
    path.with_suffix(".txt").write_text("0\t1\tspeech\n1\t2\tshuot\n")
    result = run_cli("train", "--from", "shipped", path, "--output", tmp_path / "site.onnx")
    assert result.status == 2
    assert "line 2: unknown class 'shuot'" in result.errors[0]
    assert not list(tmp_path.glob("site*"))
