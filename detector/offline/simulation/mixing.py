"""Mixes known sounds into background noise at a known signal-to-noise ratio."""

from numpy.random import Generator

from detector.core.types import FloatArray, Sound
from detector.offline.simulation import dsp, voice_styles
from detector.offline.simulation.formant_synthesis import synthesise_syllables

RELEASE_S = 0.1


def mix_at_snr(
    audio: FloatArray, sound: FloatArray, start_s: float, snr_db: float, min_noise_power: float = 0.0
) -> None:
    """Add `sound` to `audio` in place. `snr_db` compares its active power with the audio under it, in the voice band.

    `min_noise_power` is a floor for that audio's power, because people do not shout more softly when the train stops.
    """
    start_sample = dsp.seconds_to_samples(start_s)
    noise_power = float(dsp.measure_band_power(audio[start_sample : start_sample + len(sound)]).mean())
    gain = dsp.compute_snr_gain(dsp.measure_band_power(sound), max(noise_power, min_noise_power), snr_db)
    dsp.add_at(audio, sound * gain, start_sample)


def synthesise_vocalisation(rng: Generator, sound: Sound, max_duration_s: float = 1.0) -> FloatArray:
    style = voice_styles.render_scream if sound == "scream" else voice_styles.render_shout
    audio = style(rng, synthesise_syllables(rng, max_duration_s, open_vowels=True))
    return dsp.apply_fade(audio[: dsp.seconds_to_samples(max_duration_s)], 0, RELEASE_S)


def apply_reverb(sound: FloatArray, impulse_response: FloatArray) -> FloatArray:
    return dsp.apply_filter(sound, dsp.make_slope_db(0), impulse_response)
