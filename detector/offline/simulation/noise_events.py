"""Synthesisers of a carriage's loud non-vocal sounds, and of its acoustics."""

import numpy as np
from numpy.random import Generator

from detector.core.types import FloatArray
from detector.offline.simulation import dsp
from detector.offline.simulation.dsp import RATE_HZ

SCALE_SEMITONES = (0, 2, 4, 5, 7, 9, 11, 12, 14, 16)


def _make_time_axis(duration_s: float) -> FloatArray:
    return np.arange(dsp.seconds_to_samples(duration_s), dtype=np.float32) / RATE_HZ


def _sample_timbre_db(rng: Generator) -> FloatArray:
    resonance_db = dsp.make_peak_db(dsp.log_uniform(rng, 500, 3500), rng.uniform(0.15, 0.8), rng.uniform(0, 22))
    return dsp.make_slope_db(rng.uniform(-14, 0)) + dsp.sample_eq_db(rng, 5, 12) + resonance_db


def _generate_tone(rng: Generator, pitch_hz: FloatArray) -> FloatArray:
    """Return a pulse train at `pitch_hz`, sometimes with attenuated even harmonics."""
    tone = dsp.generate_pulses(pitch_hz)
    if rng.random() < 0.35 and pitch_hz.max() < 1900:
        tone -= rng.uniform(0.5, 0.71) * dsp.generate_pulses(2 * pitch_hz)
    return tone


def synthesise_buzzer(rng: Generator) -> FloatArray:
    """Synthesise a door warning: a continuous tone, beeps, or two alternating tones."""
    time_s = _make_time_axis(rng.uniform(0.4, 3))
    beats = time_s * dsp.log_uniform(rng, 0.7, 35)
    pitch_hz = np.full(len(time_s), dsp.log_uniform(rng, 90, 3200), np.float32)
    if rng.random() < 0.35:
        pitch_hz *= np.where(beats % 2 < 1, 1, rng.uniform(0.65, 1.4))
    if rng.random() < 0.4:  # an electromechanical buzzer has an onset transient and an unstable pitch
        pitch_hz *= 1 + rng.normal(0, 0.04) * np.exp(-time_s / rng.uniform(0.02, 0.12))
        pitch_hz *= 1 + rng.uniform(0, 0.008) * dsp.smooth_noise(rng, len(time_s), dsp.log_uniform(rng, 30, 3000))
    tone = _generate_tone(rng, pitch_hz)
    if rng.random() < 0.3:
        tone += rng.uniform(0.3, 1) * _generate_tone(rng, pitch_hz * rng.uniform(0.7, 1.3))
    if rng.random() < 0.3:
        tone *= 1 + rng.uniform(0.3, 1) * np.sin(2 * np.pi * dsp.log_uniform(rng, 8, 120) * time_s)
    tone += dsp.db_to_gain(rng.uniform(-45, -8)) * dsp.generate_noise(rng, len(tone))
    if rng.random() < 0.55:
        tone *= beats % 1 < rng.uniform(0.4, 0.9)
    return dsp.apply_fade(dsp.apply_filter(tone, _sample_timbre_db(rng)), dsp.log_uniform(rng, 0.003, 0.08), 0.02)


def synthesise_jingle(rng: Generator) -> FloatArray:
    """Synthesise a chime or a short tune, with a bell or organ timbre."""
    tune = np.zeros(dsp.seconds_to_samples(rng.uniform(1, 4)), np.float32)
    root_hz, beat_s = dsp.log_uniform(rng, 200, 1300), dsp.log_uniform(rng, 0.1, 0.7)
    is_bell, is_sustained = rng.random() < 0.45, rng.random() < 0.35
    ratios = [1, *np.sort(rng.uniform(1.4, 7, 4))] if rng.random() < 0.5 else [1, 2, 3, 4, 5]
    levels_db = [0, *rng.uniform(-30, 0, 4)]
    time_s = _make_time_axis(beat_s * rng.uniform(0.8, 1.2) if is_sustained else rng.uniform(0.4, 1.5))
    decay = np.exp(-time_s / (5 if is_sustained else dsp.log_uniform(rng, 0.1, 0.9)))
    vibrato = 1 + dsp.choose_random(rng, (0, 0, rng.uniform(0, 0.015))) * np.sin(2 * np.pi * rng.uniform(4, 8) * time_s)
    attack_s, voice_count, start_s = dsp.log_uniform(rng, 0.002, 0.06), dsp.choose_random(rng, (1, 1, 2, 3)), 0.0
    while start_s < len(tune) / RATE_HZ - 0.4:
        for voice in range(voice_count):
            pitch_hz = root_hz * 2 ** (dsp.choose_random(rng, SCALE_SEMITONES) / 12 - voice // 2) * vibrato
            note = dsp.generate_partials(pitch_hz, ratios, levels_db) if is_bell else dsp.generate_pulses(pitch_hz)
            dsp.add_at(tune, dsp.apply_fade(note * decay, attack_s, 0.03), dsp.seconds_to_samples(start_s))
        start_s += beat_s * dsp.choose_random(rng, (1, 1, 1, 2, 0.5))
    response_db = dsp.sample_eq_db(rng, 4) if is_bell else _sample_timbre_db(rng)
    return dsp.apply_fade(dsp.apply_filter(tune, response_db), 0, 0.2)


def synthesise_instrument(rng: Generator) -> FloatArray:
    """Synthesise a melody on a string or wind instrument, with glides and vibrato."""
    time_s = _make_time_axis(rng.uniform(1, 4))
    note = (time_s / dsp.log_uniform(rng, 0.2, 3)).astype(int)
    semitones = rng.choice(SCALE_SEMITONES, note[-1] + 1)[note[:: dsp.HOP]]
    slide = np.hanning(rng.integers(3, 9))
    semitones = np.convolve(np.pad(semitones, 5, "edge"), slide / slide.sum(), "same")[5:-5]
    bend = rng.uniform(0, 0.35) * rng.random() * np.sin(2 * np.pi * rng.uniform(4.5, 7) * time_s)
    bend += rng.uniform(0, 0.06) * dsp.smooth_noise(rng, len(time_s), 2000)
    pitch_hz = dsp.log_uniform(rng, 110, 900) * 2 ** ((dsp.resample_curve(semitones, len(time_s)) + bend) / 12)
    tone = _generate_tone(rng, pitch_hz) + dsp.db_to_gain(rng.uniform(-40, -18)) * dsp.generate_noise(rng, len(time_s))
    tone *= dsp.db_to_gains(rng.uniform(0, 3) * dsp.smooth_noise(rng, len(tone), 5000))
    return dsp.apply_fade(dsp.apply_filter(tone, _sample_timbre_db(rng)), dsp.log_uniform(rng, 0.02, 0.3), 0.15)


def synthesise_siren(rng: Generator) -> FloatArray:
    time_s = _make_time_axis(rng.uniform(2, 4))
    cycle = (time_s * dsp.log_uniform(rng, 0.12, 6) + rng.random()) % 1
    sweep = dsp.choose_random(rng, (np.sin(np.pi * cycle), cycle, 1 - cycle, np.abs(2 * cycle - 1), np.round(cycle)))
    pitch_hz = dsp.log_uniform(rng, 380, 1100) * (1 + rng.uniform(0.2, 1.1) * sweep)
    tone = dsp.apply_filter(_generate_tone(rng, pitch_hz), _sample_timbre_db(rng))
    return dsp.apply_fade(tone, dsp.log_uniform(rng, 0.005, 0.5), 0.1)


def synthesise_squeal(rng: Generator) -> FloatArray:
    """Synthesise wheel or brake squeal: a few fixed resonances with fluctuating amplitudes."""
    length = dsp.seconds_to_samples(rng.uniform(0.5, 4))
    mix: np.ndarray = np.zeros(length, np.float32)
    for _ in range(rng.integers(1, 5)):
        drift = dsp.log_uniform(rng, 0.0005, 0.012) * dsp.smooth_noise(rng, length, dsp.log_uniform(rng, 40, 6000))
        pitch_hz = dsp.log_uniform(rng, 400, 6000) * (1 + drift + np.linspace(0, rng.normal(0, 0.02), length))
        tone = dsp.generate_partials(pitch_hz, (1, 2, 3, 4), [0, *np.sort(rng.uniform(-35, 0, 3))[::-1]])
        envelope_db = rng.uniform(2, 10) * dsp.smooth_noise(rng, length, dsp.log_uniform(rng, 600, 9000))
        mix += tone * dsp.db_to_gains(np.minimum(envelope_db, 6) + rng.uniform(-12, 0))
    grinding = dsp.apply_filter(dsp.generate_noise(rng, length), _sample_timbre_db(rng) + dsp.make_slope_db(5))
    mix = dsp.normalise_rms(mix) + dsp.db_to_gain(rng.uniform(-35, 0)) * dsp.normalise_rms(grinding)
    return dsp.apply_fade(mix, dsp.log_uniform(rng, 0.02, 0.8), dsp.log_uniform(rng, 0.03, 0.5))


def synthesise_screech(rng: Generator) -> FloatArray:
    """Synthesise the stick-slip noise of a brake block or flange: one rough tone with many harmonics."""
    length = dsp.seconds_to_samples(rng.uniform(0.4, 4))
    octaves = dsp.log_uniform(rng, 0.002, 0.05) * dsp.smooth_noise(rng, length, dsp.log_uniform(rng, 15, 200))
    octaves += dsp.log_uniform(rng, 0.002, 0.025) * dsp.smooth_noise(rng, length, dsp.log_uniform(rng, 1500, 12_000))
    octaves += np.linspace(0, rng.normal(0, 0.05), length, dtype=np.float32)
    pitch_hz = dsp.log_uniform(rng, 250, 2800) * 2**octaves
    tone = _generate_tone(rng, pitch_hz)
    if rng.random() < 0.4:  # a second wheel
        tone += rng.uniform(0.3, 1) * _generate_tone(rng, pitch_hz * rng.uniform(0.7, 1.4))
    tone *= 1 + rng.uniform(0, 1) * dsp.smooth_noise(rng, length, dsp.log_uniform(rng, 30, 600))
    envelope_db = rng.uniform(0, 7) * dsp.smooth_noise(rng, length, dsp.log_uniform(rng, 800, 9000))
    tone *= dsp.db_to_gains(np.minimum(envelope_db, 5))
    tone += dsp.db_to_gain(rng.uniform(-30, 0)) * dsp.generate_noise(rng, length)
    tone = dsp.apply_filter(tone, _sample_timbre_db(rng) + dsp.make_slope_db(2) + dsp.sample_eq_db(rng, 4, 30))
    return dsp.apply_fade(tone, dsp.log_uniform(rng, 0.02, 0.7), dsp.log_uniform(rng, 0.03, 0.6))


def synthesise_whine(rng: Generator) -> FloatArray:
    """Synthesise a motor, fan or saw: harmonics that glide smoothly, without vocal tremor."""
    length = dsp.seconds_to_samples(rng.uniform(1, 4))
    octaves = rng.normal(0, 0.25) * np.linspace(0, 1, length) ** dsp.log_uniform(rng, 0.5, 2) * length / RATE_HZ / 2
    octaves += dsp.log_uniform(rng, 0.001, 0.012) * dsp.smooth_noise(rng, length, dsp.log_uniform(rng, 50, 8000))
    tone = _generate_tone(rng, dsp.log_uniform(rng, 120, 1400) * 2**octaves)
    tone *= dsp.db_to_gains(rng.uniform(0, 4) * dsp.smooth_noise(rng, length, dsp.log_uniform(rng, 100, 6000)))
    tone += dsp.db_to_gain(rng.uniform(-25, 3)) * dsp.generate_noise(rng, length)
    tone = dsp.apply_filter(tone, _sample_timbre_db(rng) + dsp.make_slope_db(3) + dsp.sample_eq_db(rng, 4, 40))
    return dsp.apply_fade(tone, dsp.log_uniform(rng, 0.01, 1), dsp.log_uniform(rng, 0.02, 0.6))


def synthesise_chirps(rng: Generator) -> FloatArray:
    """Synthesise a repeated short call, like a bird, toy or hinge."""
    mix = np.zeros(dsp.seconds_to_samples(rng.uniform(0.8, 3)), np.float32)
    length = dsp.seconds_to_samples(dsp.log_uniform(rng, 0.02, 0.3))
    melody = rng.uniform(0, 0.4) * dsp.smooth_noise(rng, length, length / rng.uniform(0.5, 3))
    pitch_hz = dsp.log_uniform(rng, 250, 3500) * 2 ** (melody + np.linspace(0, rng.normal(0, 0.4), length))
    rattle_depth, rattle_hz = dsp.choose_random(rng, (0, 1)), dsp.log_uniform(rng, 20, 200)
    rattle = 1 + rattle_depth * np.sin(np.arange(length) * 2 * np.pi * rattle_hz / RATE_HZ)
    period, irregularity = length * dsp.log_uniform(rng, 1.1, 5), rng.uniform(0, 0.5) * rng.random()
    for start_sample in np.arange(0, len(mix) - length, period):
        call = _generate_tone(rng, np.minimum(pitch_hz * 2 ** rng.normal(0, irregularity), 7000)) * rattle
        call += dsp.db_to_gain(rng.uniform(-30, -5)) * dsp.generate_noise(rng, length)
        shift = abs(rng.normal(0, irregularity)) * period * bool(start_sample)
        dsp.add_at(mix, call * np.hanning(length) ** 0.5 * rng.uniform(0.4, 1), int(start_sample + shift))
    return dsp.apply_filter(mix, _sample_timbre_db(rng))


def synthesise_bell(rng: Generator) -> FloatArray:
    """Synthesise repeatedly struck metal, like an electric bell or a bicycle bell."""
    time_s = _make_time_axis(rng.uniform(0.4, 2.5))
    pitch_hz = np.full(len(time_s), dsp.log_uniform(rng, 400, 3000))
    metal = dsp.generate_partials(pitch_hz, [1, *rng.uniform(1.02, 5, 8)], [0, *rng.uniform(-22, 0, 8)])
    since_strike_s = time_s % dsp.log_uniform(rng, 0.02, 0.7)
    clapper = dsp.generate_noise(rng, len(time_s)) * np.exp(-since_strike_s / 0.004) * rng.uniform(0, 2)
    return dsp.apply_fade(metal * np.exp(-since_strike_s / dsp.log_uniform(rng, 0.03, 0.5)) + clapper, 0.002, 0.15)


def synthesise_air_release(rng: Generator, duration_s: float | None = None) -> FloatArray:
    time_s = _make_time_axis(duration_s or rng.uniform(0.3, 2.5))
    response_db = dsp.make_bandpass_db(dsp.log_uniform(rng, 500, 3500), rng.uniform(4000, 9000))
    response_db += dsp.sample_eq_db(rng, 4, 12)
    hiss = dsp.apply_filter(dsp.generate_noise(rng, len(time_s)), response_db)
    hiss *= np.exp(-time_s / time_s[-1] * rng.uniform(0, 2))
    return dsp.apply_fade(hiss, dsp.log_uniform(rng, 0.004, 0.08), 0.08)


def synthesise_knock(rng: Generator) -> FloatArray:
    time_s = _make_time_axis(0.3)
    burst = dsp.generate_noise(rng, len(time_s)) * np.exp(-time_s / dsp.log_uniform(rng, 0.008, 0.07))
    return dsp.apply_filter(burst, dsp.make_slope_db(rng.uniform(-9, -1)) + dsp.sample_eq_db(rng, 6, 25))


def synthesise_door(rng: Generator) -> FloatArray:
    """Synthesise a sliding door: the latch, the friction and motor noise, and the end stop."""
    length = dsp.seconds_to_samples(rng.uniform(0.8, 2.5))
    sliding = dsp.normalise_rms(dsp.apply_filter(dsp.generate_noise(rng, length), _sample_timbre_db(rng)))
    speed = np.clip(np.sin(np.linspace(0.2, np.pi - 0.2, length)) * rng.uniform(1, 3), 0, 1)
    motor = dsp.apply_filter(dsp.generate_pulses(dsp.log_uniform(rng, 60, 700) * speed), _sample_timbre_db(rng))
    sound = sliding + dsp.db_to_gain(rng.uniform(-25, 0)) * dsp.normalise_rms(motor)
    sound = np.pad(dsp.apply_fade(sound, 0.2, 0.1), (0, 5000))
    for start_sample in (0, length - 500):
        dsp.add_at(sound, dsp.normalise_rms(synthesise_knock(rng)) * rng.uniform(0.5, 4), start_sample)
    return sound


def synthesise_pump(rng: Generator, duration_s: float | None = None) -> FloatArray:
    """Synthesise a piston compressor: an accelerating hum, and noise modulated at the stroke rate."""
    time_s = _make_time_axis(duration_s or rng.uniform(1.5, 4))
    spin = 1 - rng.uniform(0, 0.8) * np.exp(-time_s / rng.uniform(0.05, 0.4))
    strokes = (1 + np.cos(dsp.integrate_phase(rng.uniform(7, 28) * spin))) ** rng.uniform(1, 4)
    noise = dsp.generate_noise(rng, len(time_s)) * (strokes + rng.uniform(0, 1))
    clatter = dsp.normalise_rms(dsp.apply_filter(noise, _sample_timbre_db(rng)))
    hum = dsp.apply_filter(dsp.generate_pulses(dsp.log_uniform(rng, 25, 300) * spin), _sample_timbre_db(rng))
    return dsp.apply_fade(clatter + dsp.db_to_gain(rng.uniform(-12, 6)) * dsp.normalise_rms(hum), 0.06, 0.1)


def synthesise_impulse_response(rng: Generator) -> FloatArray:
    """Synthesise the impulse response of a carriage or platform, with a random direct-to-reverberant ratio."""
    time_s = _make_time_axis(0.5)
    tail = dsp.generate_noise(rng, len(time_s)) * np.exp(-6.9 * time_s / dsp.log_uniform(rng, 0.15, 1.6))
    tail = dsp.apply_filter(tail, dsp.make_slope_db(rng.uniform(-3, 0), 1000)) * (time_s > rng.uniform(0.002, 0.015))
    response = tail / float(np.linalg.norm(tail))
    response[0] = dsp.db_to_gain(rng.uniform(-14, 10))
    return response


def apply_loudspeaker(rng: Generator, audio: FloatArray) -> FloatArray:
    """Apply the band limit, resonance and saturation of a public-address system."""
    low_hz, high_hz = dsp.log_uniform(rng, 150, 700), dsp.log_uniform(rng, 2800, 8000)
    response_db = dsp.make_bandpass_db(low_hz, high_hz, int(rng.integers(1, 4)))
    response_db += dsp.make_peak_db(dsp.log_uniform(rng, 700, 3500), rng.uniform(0.2, 0.7), rng.uniform(0, 12))
    sound = np.tanh(dsp.normalise_rms(dsp.apply_filter(audio, response_db)) * dsp.log_uniform(rng, 0.1, 1.5))
    if rng.random() < 0.3:  # an echo from the next loudspeaker
        dsp.add_at(sound, sound * rng.uniform(0.2, 0.7), dsp.seconds_to_samples(rng.uniform(0.01, 0.12)))
    return sound


SYNTHESISERS = {  # the keys are the values of `synthesiser` in recipes
    "buzzer": synthesise_buzzer,
    "jingle": synthesise_jingle,
    "instrument": synthesise_instrument,
    "siren": synthesise_siren,
    "squeal": synthesise_squeal,
    "screech": synthesise_screech,
    "whine": synthesise_whine,
    "chirps": synthesise_chirps,
    "bell": synthesise_bell,
    "air_release": synthesise_air_release,
    "knock": synthesise_knock,
    "door": synthesise_door,
    "pump": synthesise_pump,
}
