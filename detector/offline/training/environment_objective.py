"""The environment network's objective: classify the phase of simulated rides that include passengers' sounds."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from detector.core.features import FeatureSettings
from detector.core.types import PHASES, FloatArray
from detector.offline.simulation import channel_effects, dsp
from detector.offline.simulation.dsp import HOP
from detector.offline.simulation.ride import ARRIVAL, COMPRESSOR, CRUISE, DEPARTURE, STANDBY, simulate_ride
from detector.offline.training.audio_cache import AudioCache
from detector.offline.training.layers import StatefulNetwork, TensorDict
from detector.offline.training.networks import FRAMES_PER_STEP, STEP_S, compute_step_spectra
from detector.offline.training.recipe import KINDS, NOISE_KINDS, SHOUT_KINDS, Recipe
from detector.offline.training.scene_encoding import compute_log_mel
from detector.offline.training.scene_sampler import SceneSampler
from detector.offline.training.sound_generators import Clips, mix_babble
from detector.offline.training.trainer import Objective, create_carried_state

VOICE_KINDS = tuple(kind for kind in KINDS if kind not in NOISE_KINDS)
PASSENGER_KIND_SETS = (VOICE_KINDS, VOICE_KINDS, ("speech",), SHOUT_KINDS, (*VOICE_KINDS, "machine"))
RIDE_DURATION_S = 120
SEGMENT_STEPS = 1500
MIN_REPEATED_STEPS = 150
AT_REST = len(PHASES)  # the label for "standby or compressor", which a speed log cannot distinguish
PLATFORM_KINDS = ("speech", "machine", "background", "laughter")
LABEL_WEIGHTS = (1.0, 2.0, 1.0, 1.0, 1.2, 1.0)

# For each segment.
# Rest and motion are equally probable, or the network would call every steady noise by the more frequent one.
RECORDED_CRUISE_PROBABILITY = 0.14
PLATFORM_PROBABILITY = 0.17
LONG_PHASE_PROBABILITIES = {CRUISE: 0.1, STANDBY: 0.11}  # distant stations, or a parked train
FADE_IN_PROBABILITY = 0.3
LOUD_VOICES_PROBABILITY = 0.35


def compute_ride_rows(audio: FloatArray, phase_by_frame: np.ndarray, features: FeatureSettings) -> FloatArray:
    """Return one row for each step of `audio`: its log-mel spectrum, then its phase."""
    spectra = _compute_spectra(audio, features)
    phases = phase_by_frame[FRAMES_PER_STEP - 1 :: FRAMES_PER_STEP][: len(spectra)]
    return np.column_stack([spectra, phases]).astype(np.float32)


def _record_ride(rng: Generator, audio: FloatArray, phases: np.ndarray, features: FeatureSettings) -> FloatArray:
    """Apply only mild channel effects, because a noise gate would remove the evidence of the phase."""
    return compute_ride_rows(channel_effects.simulate_microphone(rng, audio, is_mild=True), phases, features)


def _generate_rides(recordings: Mapping[str, Clips], features: FeatureSettings, rng: Generator) -> Iterator[FloatArray]:
    while True:
        ride = simulate_ride(rng, RIDE_DURATION_S, recordings, time_compression=dsp.log_uniform(rng, 0.8, 1.4))
        yield _record_ride(rng, ride.audio, ride.phases, features)


def _generate_cruises(recordings: Clips, features: FeatureSettings, rng: Generator) -> Iterator[FloatArray]:
    """Label `recordings` as cruise: they have no labels, and most are of a moving train."""
    while True:
        audio = dsp.change_speed(dsp.choose_random(rng, recordings), dsp.log_uniform(rng, 0.6, 1.6))
        audio = dsp.crop_or_loop(rng, audio, dsp.seconds_to_samples(RIDE_DURATION_S / 4))
        audio = dsp.apply_filter(audio, dsp.sample_eq_db(rng, 3))
        yield _record_ride(rng, audio, np.full(len(audio) // HOP, CRUISE), features)


def _generate_platforms(
    sampler: SceneSampler, ambiences: Clips, speech: Clips, features: FeatureSettings, rng: Generator
) -> Iterator[FloatArray]:
    """Yield a train at rest with open doors: ventilation, one of `ambiences`, babble of `speech`, and single sounds."""
    length = dsp.seconds_to_samples(RIDE_DURATION_S / 4)
    while True:
        ventilation_db = dsp.make_slope_db(rng.uniform(-9, -2)) + dsp.sample_eq_db(rng, 4)
        layers = [dsp.apply_filter(dsp.generate_noise(rng, length), ventilation_db)]
        if ambiences and rng.random() < 0.6:
            ambience = dsp.change_speed(dsp.choose_random(rng, ambiences), dsp.log_uniform(rng, 0.7, 1.4))
            layers.append(dsp.crop_or_loop(rng, ambience, length))
        if speech and (len(layers) == 1 or rng.random() < 0.3):
            layers.append(mix_babble(rng, speech, length))
        audio = np.sum([dsp.normalise_band_power(layer) * dsp.db_to_gain(rng.normal(0, 6)) for layer in layers], 0)
        builder = sampler.create_builder(rng, audio)
        sampler.add_sequence(builder, PLATFORM_KINDS, dsp.log_uniform(rng, 1, 20), snr_db=(-8, 8))
        yield _record_ride(rng, builder.scene.audio, np.full(length // HOP, STANDBY), features)


def _generate_passengers(sampler: SceneSampler, features: FeatureSettings, rng: Generator) -> Iterator[FloatArray]:
    """Yield the spectra of sounds that are independent of the phase."""
    while True:
        noise = dsp.generate_noise(rng, dsp.seconds_to_samples(SEGMENT_STEPS * STEP_S + 1))
        builder = sampler.create_builder(rng, noise, 1e-3)
        kinds = dsp.choose_random(rng, PASSENGER_KIND_SETS)
        sampler.add_sequence(builder, kinds, dsp.log_uniform(rng, 0.3, 15), snr_db=(-6, 6))
        yield _compute_spectra(builder.scene.audio, features)


class EnvironmentObjective(Objective[StatefulNetwork]):
    def __init__(self, sampler: SceneSampler, cache: AudioCache, recipe: Recipe) -> None:
        self._batch_size, self._steps_per_tick = recipe.environment.rides_per_step, recipe.steps_per_tick
        features, ride_count, scale = recipe.features, recipe.environment.rides, cache.scale_count
        factory = partial(_generate_rides, cache.load_ride_recordings(), features)
        self._rides = cache.get_or_generate("rides", features, scale(ride_count), factory)
        recordings = cache.load_labelled("ride", "cruise")
        factory = partial(_generate_cruises, recordings, features)
        self._cruises = recordings and cache.get_or_generate("cruises", features, scale(ride_count / 2), factory)
        ambiences, speech = cache.load_labelled("babble", "standby"), cache.load_labelled("speech")
        factory = partial(_generate_platforms, sampler, ambiences, speech, features)
        self._platforms = cache.get_or_generate("platforms", sampler.cache_key, scale(ride_count), factory)
        factory = partial(_generate_passengers, sampler, features)
        self._passengers = cache.get_or_generate("passengers", sampler.cache_key, scale(ride_count / 4), factory)

    def sample_ride(self, rng: Generator) -> FloatArray:
        """Return the rows of one ride, as `compute_ride_rows` lays them out."""
        if self._cruises and rng.random() < RECORDED_CRUISE_PROBABILITY:
            return _pad_to_ride_length(rng, dsp.choose_random(rng, self._cruises))
        if rng.random() < PLATFORM_PROBABILITY:
            return _pad_to_ride_length(rng, dsp.choose_random(rng, self._platforms))
        ride = dsp.choose_random(rng, self._rides)
        for phase, probability in LONG_PHASE_PROBABILITIES.items():
            if rng.random() < probability and len(run := _find_first_run(ride, phase)) >= MIN_REPEATED_STEPS:
                return _pad_to_ride_length(rng, run)
        return ride

    def sample_batch(self, rng: Generator) -> TensorDict:
        step_count = SEGMENT_STEPS // self._steps_per_tick * self._steps_per_tick
        segments = torch.from_numpy(np.stack([self._sample_segment(rng)[:step_count] for _ in range(self._batch_size)]))
        tick_ends = slice(self._steps_per_tick - 1, None, self._steps_per_tick)
        return {"spectra": segments[..., :-1], "phase": segments[:, tick_ends, -1].long()}

    def _sample_segment(self, rng: Generator) -> FloatArray:
        """Crop SEGMENT_STEPS rows of a ride, and augment their tempo, pitch, frequency response and dynamic range."""
        ride = self.sample_ride(rng)
        positions = np.arange(SEGMENT_STEPS) * dsp.log_uniform(rng, 0.75, 1.3)
        segment = ride[(positions + rng.uniform(0, len(ride) - 1 - positions[-1])).astype(int)].astype(np.float32)
        band_count = segment.shape[1] - 1
        spectra = segment[:, np.clip(np.arange(band_count) + rng.integers(-5, 6), 0, band_count - 1)]
        level = spectra.mean(axis=1, keepdims=True)
        spectra += (level - level.mean()) * rng.uniform(-0.35, 0.15) + dsp.smooth_noise(rng, band_count, 14) * 0.7
        drift = np.outer(dsp.smooth_noise(rng, SEGMENT_STEPS, 150), dsp.smooth_noise(rng, band_count, 12))
        spectra += drift * rng.uniform(0, 0.25)
        # Track and tunnels change the level as much as the speed does.
        is_moving = np.isin(segment[:, -1], (DEPARTURE, CRUISE, ARRIVAL))
        modulation = dsp.smooth_noise(rng, SEGMENT_STEPS, dsp.log_uniform(rng, 25, 300)) * rng.uniform(0, 0.7)
        depth = np.convolve(np.pad(is_moving, 50, "edge"), np.ones(101) / 101, "valid")
        spectra += (modulation * rng.random() * depth)[:, None]
        for _ in range(rng.integers(3)):  # mixed here, so that the network cannot identify a ride by its passengers
            spectra = np.log(np.exp(spectra) + np.exp(self._sample_passengers(rng, _measure_peak_level(spectra))))
        if rng.random() < FADE_IN_PROBABILITY:
            fade_steps = dsp.log_uniform(rng, 1, 100)
            gain = ((np.arange(SEGMENT_STEPS) + 0.5) / fade_steps).clip(max=1)
            spectra += rng.uniform(1, 4) * np.log(gain)[:, None]
        segment[:, :-1] = spectra
        return segment

    def _sample_passengers(self, rng: Generator, ride_level: float) -> FloatArray:
        """Return passengers' spectra near `ride_level`: continuous, or one louder burst of up to 30 s."""
        spectra = np.roll(dsp.choose_random(rng, self._passengers)[:SEGMENT_STEPS], rng.integers(SEGMENT_STEPS), axis=0)
        spectra = spectra.astype(np.float32) + (ride_level - _measure_peak_level(spectra))
        if rng.random() > LOUD_VOICES_PROBABILITY:
            return spectra + rng.uniform(-5, 2)
        start_step = rng.integers(SEGMENT_STEPS)
        spectra[:start_step] -= 30
        spectra[start_step + rng.integers(50, SEGMENT_STEPS // 2) :] -= 30
        return spectra + rng.uniform(1, 7)

    def compute_loss(self, network: StatefulNetwork, batch: TensorDict, carry: TensorDict) -> tuple[Tensor, TensorDict]:
        # LSTM state from another ride trains the network to recover from a wrong estimate.
        logits, state = network(batch["spectra"], create_carried_state(network, len(batch["phase"]), carry, 0.4))
        by_phase = logits.transpose(1, 2).log_softmax(1)
        by_label = torch.cat([by_phase, by_phase[:, [STANDBY, COMPRESSOR]].logsumexp(1, keepdim=True)], dim=1)
        loss = functional.nll_loss(by_label, batch["phase"], torch.tensor(LABEL_WEIGHTS), reduction="none").mean()
        return loss, {"memory": state["memory"].detach()}


def _find_first_run(ride: FloatArray, phase: int) -> FloatArray:
    """Return the first run of consecutive rows of `ride` that are labelled `phase`."""
    indices = np.flatnonzero(ride[:, -1] == phase)
    return ride[indices[indices - indices[:1] == np.arange(len(indices))]]


def _pad_to_ride_length(rng: Generator, rows: FloatArray) -> FloatArray:
    """Extend `rows`, in a random direction, to RIDE_DURATION_S by reflection."""
    rows = rows[:: dsp.choose_random(rng, (1, -1))]
    return np.pad(rows, ((0, max(round(RIDE_DURATION_S / STEP_S) - len(rows), 0)), (0, 0)), "reflect")


def _compute_spectra(audio: FloatArray, features: FeatureSettings) -> FloatArray:
    return compute_step_spectra(torch.from_numpy(compute_log_mel(audio, features))[None])[0].numpy()


def _measure_peak_level(spectra: FloatArray) -> float:
    return float(np.percentile(spectra[::10, 8:48].max(axis=1), 90))
