"""The thesis's systems: worked examples, and every recipe trained briefly on easily separable tones."""

import numpy as np
import onnx
import pytest
import soundfile
import torch
from python_speech_features import fbank, mfcc

from detector.core.features import MfccFramer
from detector.core.types import PHASES, SOUND_CLASSES
from detector.core.vote import MajorityVote
from detector.model import Model
from detector.offline.evaluation.frame_metrics import compute_frame_metrics
from detector.offline.evaluation.smoothing import apply_block_vote, apply_sliding_vote, smooth_decisions
from detector.offline.evaluation.task_scoring import marginalise_confusion, trace_both_protocols
from detector.offline.labels import Label, Recording, format_audacity_labels
from detector.offline.tasks import IGNORE_INDEX, TASKS, find_segments
from detector.offline.thesis import frame_objective
from detector.offline.thesis.networks import FrontEnd, WindowedTrunk
from detector.offline.thesis.rbm import Rbm, pretrain_layers
from detector.offline.thesis.recipe import FrontEndRecipe, SystemRecipe
from tests.support import audio
from tests.support.daemon import Daemon
from tests.support.machine import PROJECT_ROOT

RECIPE_DIRECTORY = PROJECT_ROOT / "models" / "thesis"
RECIPES = sorted(RECIPE_DIRECTORY.glob("*.yaml"))


@pytest.fixture(scope="module")
def tones(tmp_path_factory):
    """Two recordings, in which each sound and each phase has its own frequency."""
    directory, time_s = tmp_path_factory.mktemp("tones"), np.arange(14_400) / 16_000
    for seed, name in enumerate(("train", "test")):
        rng, segments, labels = np.random.default_rng(seed), [], []
        for index, cell in enumerate(rng.permutation(20)):
            sound, phase = divmod(cell, 5)
            chord = sum(np.sin(2 * np.pi * hz * time_s) for hz in (250 + 280 * sound, 1500 + 500 * phase))
            segments.append(0.1 * chord + rng.normal(0, 0.01, len(time_s)))
            labels += [Label(0.9 * index, 0.9 * (index + 1), label) for label in (SOUND_CLASSES[sound], PHASES[phase])]
        soundfile.write(directory / f"{name}.wav", np.concatenate(segments), 16_000)
        (directory / f"{name}.txt").write_text(format_audacity_labels(labels))
    return directory


@pytest.fixture
def train(run_cli, tones, tmp_path, monkeypatch):
    shapes = {"nn": (64, 1), "dbn": (64, 1), "cnn": (24, 1), "lstm": (12, 12)}
    monkeypatch.setattr(frame_objective, "BATCH_SHAPES", shapes)

    def run(name, step_count=80):
        recipe, model = RECIPE_DIRECTORY / f"{name}.yaml", tmp_path / "system.onnx"
        options = ("-o", model, "--steps", step_count, "--workers", 0)
        result = run_cli("train", "--recipe", recipe, tones / "train.wav", *options)
        assert result.status == 0
        return model

    return run


@pytest.mark.parametrize("name", [path.stem for path in RECIPES])
def test_exported_system_beats_chance_on_its_task(train, run_cli, tones, name):
    model = train(name)
    (result,) = run_cli("evaluate", tones / "test.wav", "--model", model, "--json", "--pre-segmented").lines
    for scores in result["task"].values():
        assert scores["mean_recall"] > 1 / len(scores["classes"]) + 0.2
    assert result["task"]
    assert result["data_to_parameters"] is not None
    phases = {line.get("state") for line in run_cli("scan", "--json", "--model", model, tones / "test.wav").lines}
    assert (phases <= {"unknown", None}) != TASKS[Model(model).description.task].has_phases


def test_default_workers_train_same_system_as_main_process(run_cli, tones, tmp_path):
    arguments = ("train", "--recipe", RECIPE_DIRECTORY / "nn-10.yaml", tones / "train.wav", "--steps", 3)
    assert run_cli(*arguments, "-o", tmp_path / "workers.onnx").status == 0
    assert run_cli(*arguments, "-o", tmp_path / "main.onnx", "--workers", 0).status == 0
    assert (tmp_path / "workers.onnx").read_bytes() == (tmp_path / "main.onnx").read_bytes()


def test_system_keeps_released_input_names(train):
    assert [tensor.name for tensor in onnx.load(train("lstm-128", 2)).graph.input] == ["mfcc", "trunk"]


def test_daemon_reports_system_without_voice_classes_as_deaf(train, enter_context, tmp_path, write_wav):
    daemon = enter_context(
        Daemon(tmp_path, "--model", train("environment", 2), "--input", write_wav(audio.make_ride(1)))
    )
    assert daemon.process.wait(60) == 0
    assert '"code": "model_deaf"' in daemon.output


def test_pre_segmented_scores_ignore_preceding_audio(train, tones, write_wav):
    model, sound = Model(train("lstm-128", 2)), soundfile.read(tones / "test.wav")[0]
    other = np.concatenate([sound[:1], sound[:1:-1][:15_000], sound[15_001:]])

    def compute_scores(samples):
        recording = Recording(write_wav(samples), [Label(1, 2, "shout")])
        protocols = trace_both_protocols([recording], model, model.description.rule)
        return np.array([trace.task[100:110] for ((trace, _),) in protocols])

    streaming, pre_segmented = np.abs(compute_scores(sound) - compute_scores(other)).max(axis=(1, 2))
    assert pre_segmented < 1e-6 < streaming


def test_labels_without_task_classes_are_rejected(run_cli, write_wav, tmp_path):
    path = write_wav(audio.make_ride(2))
    path.with_suffix(".txt").touch()
    result = run_cli("train", "--recipe", RECIPES[0], path, "-o", tmp_path / "a.onnx")
    assert result.status == 2
    assert "too few classes" in result.errors[0]


@pytest.mark.parametrize("rate_hz", [16_000, 44_100])
def test_features_match_python_speech_features(rate_hz):
    sound, high_hz = np.random.default_rng(0).normal(0, 0.1, rate_hz // 4), min(rate_hz / 2, 20_000)
    settings = FrontEndRecipe("mfcc", str(rate_hz), high_hz).settings
    options = {
        "nfilt": 40,
        "nfft": settings.fft_samples,
        "lowfreq": 50,
        "highfreq": high_hz,
        "preemph": 1,
        "winfunc": np.hanning,
    }
    features = torch.from_numpy(MfccFramer(settings).push(sound))
    bands = fbank(sound, rate_hz, **options)[0][: len(features)]
    cepstra = mfcc(sound, rate_hz, numcep=40, ceplifter=0, appendEnergy=False, **options)[: len(features)]
    energy = np.log(bands.sum(axis=1, keepdims=True))
    expected = {"mfcc": cepstra, "mfsc": np.log(bands) - energy, "mfcc12+energy": np.hstack([cepstra[:, 1:13], energy])}
    for kind, reference in expected.items():
        np.testing.assert_allclose(
            FrontEnd(FrontEndRecipe(kind, str(rate_hz), high_hz))(features), reference, atol=2e-3
        )


def test_streaming_cnn_matches_cnn_on_each_window():
    trunk, frames = WindowedTrunk(SystemRecipe("", "cnn", context_frames=50)), torch.randn(1, 53, 40)
    for last in range(49, 53):  # the pooling drops the six oldest frames of a window
        maps = torch.max_pool2d(trunk.maps[0](frames[:, None, last - 43 : last + 1]), 10).relu()
        torch.testing.assert_close(trunk.extract_windows(frames)[:, last - 49], maps.transpose(1, 2).flatten(1))


@pytest.mark.parametrize(
    ("is_gaussian", "reconstruction", "negative_hidden"), [(False, [0.75, 0.5], 0.695), (True, [1.0986, 0], 0.7698)]
)
def test_contrastive_divergence_matches_worked_example(is_gaussian, reconstruction, negative_hidden):
    """Weights (ln 3, 0) and data (1, 1): the hidden unit is active with probability 3/4, and is sampled as active."""
    layer = torch.nn.Linear(2, 1).requires_grad_(False)
    layer.weight[:], layer.bias[:] = torch.tensor([np.log(3), 0]), 0
    weights, hidden, visible = Rbm(layer, is_gaussian=is_gaussian).compute_gradients(torch.ones(1, 2), torch.round)
    assert weights[0].tolist() == pytest.approx([0.75 - negative_hidden * unit for unit in reconstruction], abs=1e-3)
    assert hidden.tolist() == pytest.approx([0.75 - negative_hidden], abs=1e-3)
    assert visible.tolist() == pytest.approx([1 - unit for unit in reconstruction], abs=1e-3)


def test_pretraining_separates_two_unlabelled_clusters():
    torch.manual_seed(0)
    layers, centres = [torch.nn.Linear(8, 6), torch.nn.Linear(6, 4)], torch.tensor([[1.0] * 8, [-1.0] * 8])

    def measure_distance():
        return torch.dist(*layers[1](layers[0](centres).sigmoid()).sigmoid())

    initial_distance = measure_distance()
    pretrain_layers(layers, lambda: centres.repeat(16, 1) + 0.3 * torch.randn(32, 8), 800)
    assert measure_distance() > 5 * initial_distance


def test_marginalisation_weights_compound_classes_by_duration():
    """30 s of shouts in cruise, 80 % correct; 10 s in standby, half classified as cruise shouts and half as speech."""
    task, confusion_s = TASKS["compound"], np.zeros((15, 15))
    get_index = [member.name for member in task.classes].index
    confusion_s[get_index("shout+cruise"), [get_index("shout+cruise"), get_index("background+cruise")]] = 24, 6
    confusion_s[get_index("shout+standby"), [get_index("shout+cruise"), get_index("speech+standby")]] = 5, 5
    voice, phases = (marginalise_confusion(confusion_s, membership) for membership in task.get_head_matrices())
    assert (voice[0] / 40).tolist() == [(30 * 0.8 + 10 * 0.5) / 40, 10 * 0.5 / 40, 30 * 0.2 / 40]
    assert phases[0].tolist() == [5, 0, 0, 5, 0]
    assert phases[3].tolist() == [0, 0, 0, 30, 0]


def test_thresholded_metrics_allow_several_classes_or_none():
    scores = compute_frame_metrics(np.array([[6.0, 8], [1, 0]]), "ab", np.array([10.0, 5]))
    a, b = scores.classes.values()
    assert a.recall == 0.6
    assert a.false_detection_rate == 0.2
    assert b.recall == 0
    assert b.false_detection_rate == 0.8
    assert scores.accuracy is None


def get_example_targets(task_name):
    return TASKS[task_name].get_targets(np.array([0, 1, 1, 2, 3, 3]), np.array([3, 3, 4, 4, -1, -1]))


def test_targets_ignore_sounds_outside_task():
    assert get_example_targets("shout-noise").ravel().tolist() == [IGNORE_INDEX, 0, 0, IGNORE_INDEX, 1, 1]


@pytest.mark.parametrize(
    ("task_name", "expected"), [("voice", [[0, 3], [3, 4], [4, 6]]), ("compound", [[0, 2], [2, 3], [3, 4]])]
)
def test_segments_are_runs_of_equal_targets(task_name, expected):
    assert find_segments(get_example_targets(task_name)).tolist() == expected


def test_smoothing_replaces_decision_between_equal_neighbours():
    assert smooth_decisions(np.array([0, 1, 0, 0, 1, 2, 2, 0])).tolist() == [0, 0, 0, 0, 1, 2, 2, 0]


def test_block_vote_assigns_each_block_its_mode():
    assert apply_block_vote(np.array([1, 1, 0, 2, 1, 0, 2, 2, 0, 2, 1]), 5).tolist() == [1] * 5 + [2] * 5 + [1]


@pytest.mark.parametrize("window_size", [1, 4, 5])
def test_sliding_vote_matches_streaming_majority_vote(window_size):
    scores = np.random.default_rng(0).random((30, 1))
    expected = list(map(MajorityVote(window_size).push, scores[:, 0]))
    assert apply_sliding_vote(scores, window_size)[:, 0].tolist() == expected
