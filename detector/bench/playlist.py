"""Synthesises the recordings that are played when the user supplies none."""

from collections.abc import Callable, Iterator
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.random import Generator

from detector.core.types import FloatArray, Sound
from detector.offline.labels import Label, Recording
from detector.offline.simulation import dsp, noise_events, voice_styles
from detector.offline.simulation.formant_synthesis import synthesise_syllables
from detector.offline.simulation.mixing import apply_reverb, mix_at_snr, synthesise_vocalisation
from detector.offline.simulation.ride import simulate_ride

RATE_HZ = 48_000  # the rate of most microphones, so that resampling is timed too
LEAD_IN_S = 2.5
JITTER_S = 0.2  # spreads the onsets over the positions within a block and a step
SINGLE_SHOUT_INTERVAL_S = 3.0
SINGLE_SHOUT_HOLD_S = 0.5  # makes each shout a separate event; it does not affect when an event starts
QUARREL_SHOUT_COUNT = 6
QUARREL_SHOUT_INTERVAL_S = 2.0
NEGATIVE_INTERVAL_S = 4.0
MAX_NEGATIVE_DURATION_S = 3.0
SNR_DB = 15
RIDE_DURATION_S = 60
RIDE_DBFS = -45
SHOUT_CLASSES: tuple[Sound, ...] = ("scream", "shout")


def _synthesise_speech(rng: Generator) -> FloatArray:
    return voice_styles.render_talk(rng, synthesise_syllables(rng, MAX_NEGATIVE_DURATION_S))


NEGATIVE_SYNTHESISERS: tuple[Callable[[Generator], FloatArray], ...] = (
    _synthesise_speech,
    noise_events.synthesise_squeal,
    lambda rng: voice_styles.render_song(rng, synthesise_syllables(rng, MAX_NEGATIVE_DURATION_S)),
    noise_events.synthesise_buzzer,
    lambda rng: noise_events.apply_loudspeaker(rng, _synthesise_speech(rng)),
    noise_events.synthesise_door,
    noise_events.synthesise_instrument,
    noise_events.synthesise_siren,
    noise_events.synthesise_jingle,
    noise_events.synthesise_air_release,
)


class Playlist:
    """Writes reproducible sounds, mixed into a simulated ride, to `output_directory`."""

    def __init__(self, output_directory: Path) -> None:
        self._output_directory = output_directory
        self._rng = np.random.default_rng(0)
        self._ride = dsp.normalise_band_power(simulate_ride(self._rng, RIDE_DURATION_S).audio)
        self._impulse_response = noise_events.synthesise_impulse_response(self._rng)

    def write_single_shouts(self, count: int) -> Recording:
        return self._write_shouts("single cries", self._rng, count, SINGLE_SHOUT_INTERVAL_S)

    def write_quarrel(self, seed: int) -> Recording:
        """Write one quarrel to a separate recording, because the detector's state depends on earlier shouting."""
        rng = np.random.default_rng([2, seed])
        return self._write_shouts(f"quarrel {seed}", rng, QUARREL_SHOUT_COUNT, QUARREL_SHOUT_INTERVAL_S)

    def write_negatives(self, count: int) -> Recording:
        rng = np.random.default_rng(3)
        sounds = (dsp.crop_random(rng, make(rng), MAX_NEGATIVE_DURATION_S) for make in cycle(NEGATIVE_SYNTHESISERS))
        return self._write_recording("harmless sounds", rng, sounds, count, NEGATIVE_INTERVAL_S, "background")

    def _write_shouts(self, title: str, rng: Generator, count: int, interval_s: float) -> Recording:
        sounds = (synthesise_vocalisation(rng, sound_class) for sound_class in cycle(SHOUT_CLASSES))
        return self._write_recording(title, rng, sounds, count, interval_s, "shout")

    def _write_recording(
        self, title: str, rng: Generator, sounds: Iterator[FloatArray], count: int, interval_s: float, label: str
    ) -> Recording:
        audio = dsp.crop_or_loop(rng, self._ride, dsp.seconds_to_samples(LEAD_IN_S + count * interval_s))
        labels = []
        for index, sound in enumerate(islice(sounds, count)):
            start_s = LEAD_IN_S + index * interval_s + rng.uniform(0, JITTER_S)
            mix_at_snr(audio, apply_reverb(sound, self._impulse_response), start_s, SNR_DB)
            labels.append(Label(start_s, start_s + len(sound) / dsp.RATE_HZ, label))
        path = self._output_directory / f"{title}.wav"
        soundfile.write(path, soxr.resample(audio * dsp.db_to_gain(RIDE_DBFS), dsp.RATE_HZ, RATE_HZ), RATE_HZ)
        return Recording(path, labels)
