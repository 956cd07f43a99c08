"""Voice styles: render any utterance as speech, a shout, a scream, a song or a child's voice."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from detector.core.types import FloatArray
from detector.offline.simulation import dsp
from detector.offline.simulation.dsp import BINS_HZ, FRAMES_PER_S
from detector.offline.simulation.vocoder import Utterance, analyse_utterance, render_utterance

# The long-term spectrum at high vocal effort: a weak fundamental and a strong first formant.
EFFORT_SPECTRUM_DB = np.interp(
    BINS_HZ, [0, 250, 500, 800, 1300, 2000, 3000, 4000, 5500, 8000], [-14, -8, -3, 0, -2, -8, -11, -19, -29, -36]
)


def render_talk(rng: Generator, voice: Utterance) -> FloatArray:
    """Render ordinary speech of another speaker, so that vocoder artefacts do not predict the class."""
    pitch_hz = min(voice.mean_pitch_hz * dsp.log_uniform(rng, 0.75, 1.3), rng.uniform(250, 310))
    voice = _shift_pitch(voice, pitch_hz, rng.uniform(0.7, 1.5))
    voice = voice.stretch_time(1 + voice.vowel_weight * rng.uniform(-0.4, 0.5)).shift_formants(rng.uniform(0.9, 1.12))
    return render_utterance(rng, voice, rng.uniform(0, 0.35) * rng.random())


def render_imitation(rng: Generator, voice: Utterance) -> FloatArray:
    """Render the same sound with slightly different pitch, formants and tempo."""
    voice = _shift_pitch(voice, voice.mean_pitch_hz * dsp.log_uniform(rng, 0.88, 1.15), rng.uniform(0.8, 1.2))
    voice = voice.stretch_time(np.full(len(voice), rng.uniform(0.8, 1.3))).shift_formants(rng.uniform(0.93, 1.08))
    return render_utterance(rng, voice, rng.uniform(0, 0.5) * rng.random())


def render_shout(rng: Generator, voice: Utterance) -> FloatArray:
    """Render shouted words: high pitch, a raised first formant, and long loud vowels."""
    voice = _crop_phrase(rng, voice, rng.uniform(0.6, 2.2))
    spoken_hz = voice.mean_pitch_hz
    pitch_hz = max(estimate_shout_pitch_hz(spoken_hz) * dsp.log_uniform(rng, 0.78, 1.3), spoken_hz * 1.1)

    vowels = voice.vowel_weight
    lengths = rng.uniform(0.6, 1.0) + vowels * rng.uniform(-0.15, 0.7)
    if rng.random() < 0.35:  # sustain one vowel, as in a call
        sustained_frame = np.argmax(vowels * rng.random(len(voice)))
        lengths += vowels * rng.uniform(1, 7) * np.exp(-0.5 * ((np.arange(len(voice)) - sustained_frame) / 5) ** 2)
    voice = _shift_pitch(voice.stretch_time(lengths), pitch_hz, rng.uniform(0.3, 1.3))

    # Pitch follows subglottal pressure, so it rises and falls in each syllable.
    pressure = np.convolve(np.pad(voice.vowel_weight, 7), np.hanning(15) / 7, "valid") - 0.8
    octaves = rng.uniform(0.1, 0.7) * pressure + rng.uniform(0, 0.5) * _sample_contour(rng, len(voice))
    voice = replace(voice, pitch_hz=voice.pitch_hz * 2 ** (octaves + _sample_tremor(rng, len(voice))))
    voice = _add_effort(rng, voice.shift_formants(rng.uniform(0.93, 1.1), rng.uniform(50, 220)))
    return render_utterance(rng, voice, rng.uniform(0.05, 1.0) * rng.uniform(0.3, 1))


def render_scream(rng: Generator, voice: Utterance) -> FloatArray:
    """Render a sustained scream with a mean pitch of 260 to 2200 Hz."""
    voice = _crop_phrase(rng, voice, rng.uniform(0.25, 1.0))
    vowels = voice.vowel_weight**2
    frame_count = dsp.log_uniform(rng, 0.45, 2.6) * FRAMES_PER_S
    voice = voice.stretch_time(0.4 + vowels * frame_count / vowels.sum())
    pitch_hz = dsp.log_uniform(rng, *dsp.choose_random(rng, ((260, 520), (380, 750), (600, 1300), (900, 2200))))
    voice = _shift_pitch(voice, pitch_hz, rng.uniform(0.1, 0.9))
    octaves = rng.uniform(0.3, 1.1) * _sample_contour(rng, len(voice)) + _sample_tremor(rng, len(voice))
    if rng.random() < 0.2:  # a register break
        octaves += rng.uniform(0.1, 0.6) * (dsp.smooth_noise(rng, len(voice), 50) > 0.4)
    voice = replace(voice, pitch_hz=np.minimum(voice.pitch_hz * 2**octaves, 3000))
    formant_scale = rng.uniform(0.92, 1.12) * (pitch_hz / 500) ** 0.1
    voice = _add_effort(rng, voice.shift_formants(formant_scale, rng.uniform(60, 260)), np.clip(pitch_hz / 650, 1, 1.9))
    return render_utterance(rng, voice, rng.uniform(0.05, 1.05))


def render_shriek(rng: Generator, voice: Utterance) -> FloatArray:
    """Render a long, high-pitched scream, often with tremor or aperiodic segments."""
    voice = _sustain_vowel(rng, voice, dsp.log_uniform(rng, 0.7, 3.8))
    pitch_hz = float(np.clip(voice.mean_pitch_hz * dsp.log_uniform(rng, 1.3, 3), rng.uniform(600, 1100), 2600))
    voice = _apply_scream_pitch(rng, voice, pitch_hz)
    voice = voice.shift_formants(rng.uniform(0.98, 1.18), rng.uniform(80, 300))
    voice = _add_effort(rng, voice, np.clip(pitch_hz / 650, 1.2, 2.2))
    return render_utterance(rng, voice, rng.uniform(0, 1.1))


def render_roar(rng: Generator, voice: Utterance) -> FloatArray:
    """Render a long, low-pitched scream."""
    voice = _sustain_vowel(rng, voice, dsp.log_uniform(rng, 0.7, 3.5))
    pitch_hz = float(np.clip(voice.mean_pitch_hz * dsp.log_uniform(rng, 0.9, 1.8), rng.uniform(270, 400), 700))
    voice = _apply_scream_pitch(rng, voice, pitch_hz)
    voice = _add_effort(rng, voice.shift_formants(rng.uniform(0.88, 1.05), rng.uniform(40, 200)), rng.uniform(1, 1.35))
    return render_utterance(rng, voice, rng.uniform(0.25, 1.3))


def render_song(rng: Generator, voice: Utterance) -> FloatArray:
    """Render each syllable as a note of a scale, with vibrato, at normal or high vocal effort."""
    spoken_hz = voice.mean_pitch_hz
    voice = _crop_phrase(rng, voice, rng.uniform(1.2, 2.5))
    voice = voice.stretch_time(0.8 + voice.vowel_weight * dsp.log_uniform(rng, 0.6, 4)).crop_frames(0, 5 * FRAMES_PER_S)
    frame_count = len(voice)
    starts_syllable = np.diff((voice.vowel_weight > 0.5).astype(int), prepend=0) > 0
    note = np.cumsum(starts_syllable | (rng.random(frame_count) < 0.008))
    semitones = np.cumsum(rng.choice([-5, -4, -3, -2, -2, -1, 0, 0, 0, 1, 2, 2, 3, 4, 5], note[-1] + 1))[note]
    glide = np.hanning(rng.integers(5, 14))
    semitones = np.convolve(np.pad(semitones, 7, "edge"), glide / glide.sum(), "same")[7 : frame_count + 7]
    vibrato = np.sin(2 * np.pi * rng.uniform(4.5, 6.8) * np.arange(frame_count) / FRAMES_PER_S)
    vibrato *= rng.uniform(0, 1.1) * rng.random() * np.clip(1 + 0.5 * dsp.smooth_noise(rng, frame_count, 40), 0, 2)
    semitones = np.clip(semitones - semitones.mean(), -7, 7) + vibrato + 0.12 * dsp.smooth_noise(rng, frame_count, 12)
    pitch_hz = min(spoken_hz * dsp.log_uniform(rng, 1, 2), rng.uniform(380, 620)) * 2 ** (semitones / 12)
    voice = replace(voice, pitch_hz=pitch_hz).shift_formants(rng.uniform(0.95, 1.05))
    if rng.random() < 0.45:
        voice = _add_effort(rng, voice.shift_formants(1, rng.uniform(0, 130)))
    return render_utterance(rng, voice, rng.uniform(0, 0.3) * rng.random())


def render_child(rng: Generator, voice: Utterance) -> FloatArray:
    """Render the utterance with a child's pitch and formants, in half of the cases at high vocal effort."""
    spoken_hz = voice.mean_pitch_hz
    is_calling = rng.random() < 0.5
    pitch_hz = max(dsp.log_uniform(rng, *(380, 680) if is_calling else (270, 430)), spoken_hz * 1.1)
    voice = _shift_pitch(voice, pitch_hz, rng.uniform(0.6, 1.3))
    voice = voice.stretch_time(1 + voice.vowel_weight * rng.uniform(-0.2, 0.8))
    if is_calling:
        voice = _add_effort(rng, voice.shift_formants(1, rng.uniform(30, 150)))
    formant_scale = np.interp(spoken_hz, [120, 250], [1.45, 1.22]) * rng.uniform(0.92, 1.08)
    return render_utterance(rng, voice.shift_formants(formant_scale), rng.uniform(0, 0.4) * rng.random())


def render_loud_laugh(rng: Generator, voice: Utterance) -> FloatArray:
    """Render a quiet laugh at high vocal effort, keeping its rhythm."""
    voice = _shift_pitch(voice, min(voice.mean_pitch_hz * dsp.log_uniform(rng, 1, 2), 950), rng.uniform(0.8, 1.3))
    voice = voice.stretch_time(rng.uniform(0.8, 1.15) + voice.vowel_weight * rng.uniform(0, 0.5))
    voice = _add_effort(rng, voice.shift_formants(rng.uniform(0.95, 1.2), rng.uniform(0, 180)), rng.uniform(1, 1.4))
    return render_utterance(rng, voice, rng.uniform(0, 0.7) * rng.random())


def render_wail(rng: Generator, voice: Utterance) -> FloatArray:
    """Render the cry of another baby or toddler, extending a telephone recording's bandwidth."""
    envelope_db = voice.envelope_db
    upper_db = envelope_db[:, (BINS_HZ > 2200) & (BINS_HZ < 3400)].mean(axis=1, keepdims=True)
    upper_db = upper_db + dsp.make_slope_db(rng.uniform(-24, -4), 3400) + dsp.sample_eq_db(rng, 4, 30)
    upper_db += envelope_db[:, BINS_HZ == 3200].mean() - upper_db[:, BINS_HZ == 3200].mean()
    extended_db = np.maximum(envelope_db, upper_db)
    voice = replace(voice, envelope_db=np.where(BINS_HZ > 3400, extended_db, envelope_db))
    voice = _shift_pitch(voice, voice.mean_pitch_hz * dsp.log_uniform(rng, 0.8, 1.3), rng.uniform(0.7, 1.4))
    voice = voice.stretch_time(1 + voice.vowel_weight * rng.uniform(-0.4, 0.8)).shift_formants(rng.uniform(0.82, 1.12))
    return render_utterance(rng, voice, rng.uniform(0, 0.9) * rng.random())


def resample_as_shout(rng: Generator, audio: FloatArray, pitch_hz: float) -> FloatArray:
    """Resample `audio`, whose mean pitch is `pitch_hz`, to a shout's pitch and filter it to a shout's formants."""
    target_hz = estimate_shout_pitch_hz(pitch_hz) * rng.uniform(0.75, 1.15)
    speed = float(np.clip(target_hz / pitch_hz, rng.uniform(1, 1.2), 1.9))
    resampled = dsp.change_speed(audio, speed)
    source = analyse_utterance(resampled)
    target = _add_effort(rng, source.shift_formants(rng.uniform(0.95, 1.1) / speed, rng.uniform(30, 170)))
    return _transfer_envelope(resampled, source, target)


def resample_neutral(rng: Generator, audio: FloatArray, pitch_hz: float) -> FloatArray:
    """Resample and filter as `resample_as_shout` does, without adding vocal effort or reaching a shout's pitch."""
    speed = dsp.log_uniform(rng, 0.8, float(np.clip(240 / pitch_hz, 1.15, 1.7)))
    resampled = dsp.change_speed(audio, speed)
    source = analyse_utterance(resampled)
    return _transfer_envelope(resampled, source, source.shift_formants(rng.uniform(0.88, 1.14) / speed))


def _transfer_envelope(audio: FloatArray, source: Utterance, target: Utterance) -> FloatArray:
    change_db = np.clip(target.envelope_db - source.envelope_db, -30, 24)
    return dsp.compute_istft(dsp.compute_stft(audio) * dsp.db_to_gains(change_db))


def estimate_shout_pitch_hz(spoken_hz: float) -> float:
    return float(np.interp(spoken_hz, [100, 160, 220, 300], [275, 325, 400, 460]))


# The keys are the values of `style` in recipes.
RESAMPLING_STYLES = {"raised": resample_as_shout, "retuned": resample_neutral}
STYLES = {
    "talk": render_talk,
    "imitation": render_imitation,
    "shout": render_shout,
    "scream": render_scream,
    "shriek": render_shriek,
    "roar": render_roar,
    "song": render_song,
    "child": render_child,
    "hearty": render_loud_laugh,
    "wail": render_wail,
}


def _crop_phrase(rng: Generator, voice: Utterance, duration_s: float) -> Utterance:
    """Return up to about `duration_s` of `voice`, starting just before a vowel."""
    vowels = voice.vowel_weight
    is_vowel = vowels >= 0.6 * vowels.max()
    onsets = np.flatnonzero(np.diff(is_vowel.astype(int), prepend=0) > 0)
    frame_count = int(duration_s * FRAMES_PER_S)
    onset = rng.choice(onsets[onsets <= max(len(voice) - frame_count, int(onsets[0]))])
    start_frame = int(np.clip(onset - rng.integers(3, 12), 0, len(voice) - 8))
    last_vowel = np.flatnonzero(is_vowel[: onset + frame_count])[-1]
    return voice.crop_frames(start_frame, int(last_vowel) + 10)


def _sustain_vowel(rng: Generator, voice: Utterance, duration_s: float) -> Utterance:
    """Return a loud vowel of `voice` and its onset, stretched to about `duration_s`."""
    voice = _crop_phrase(rng, voice, rng.uniform(0.2, 0.7))
    vowels = voice.vowel_weight**4
    return voice.stretch_time(0.3 + vowels * duration_s * FRAMES_PER_S / vowels.sum())


def _apply_scream_pitch(rng: Generator, voice: Utterance, pitch_hz: float) -> Utterance:
    frame_count = len(voice)
    voice = _shift_pitch(voice, pitch_hz, rng.uniform(0, 0.5))
    octaves = rng.uniform(0.15, 1) * _sample_contour(rng, frame_count)
    octaves += rng.uniform(0.4, 1.2) * _sample_tremor(rng, frame_count)
    if rng.random() < 0.2:  # strong tremor
        octaves += rng.uniform(0.03, 0.1) * dsp.smooth_noise(rng, frame_count, rng.uniform(5, 12))
    if rng.random() < 0.2:  # a register break
        octaves += rng.uniform(-0.4, 0.5) * (dsp.smooth_noise(rng, frame_count, 60) > 0.5)
    voicing = voice.voicing
    if rng.random() < 0.35:  # aperiodic phonation
        voicing = voicing * np.clip(rng.uniform(0.4, 1) + 0.4 * dsp.smooth_noise(rng, frame_count, 40), 0.25, 1)
    return replace(voice, pitch_hz=(voice.pitch_hz * 2**octaves).clip(max=3200), voicing=voicing)


def _shift_pitch(voice: Utterance, mean_hz: float, range_exponent: float) -> Utterance:
    contour = np.clip(voice.pitch_hz / voice.mean_pitch_hz, 0.55, 1.6)
    return replace(voice, pitch_hz=mean_hz * contour**range_exponent)


def _sample_contour(rng: Generator, frame_count: int) -> FloatArray:
    """Return a pitch contour in octaves: a fast rise, a declining plateau and a final fall."""
    time_s = np.arange(frame_count) / FRAMES_PER_S
    rise = rng.uniform(0.2, 0.9) * np.exp(-time_s / dsp.log_uniform(rng, 0.03, 0.2))
    fall = rng.uniform(0.1, 0.9) * np.exp(-time_s[::-1] / dsp.log_uniform(rng, 0.05, 0.4))
    curve: FloatArray = np.linspace(0, rng.normal(-0.1, 0.17), frame_count) - rise - fall
    return curve - float(np.median(curve))


def _sample_tremor(rng: Generator, frame_count: int) -> FloatArray:
    """Return pitch drift and tremor in octaves, which distinguish a voice from a machine."""
    drift = rng.uniform(0.01, 0.07) * dsp.smooth_noise(rng, frame_count, rng.uniform(15, 50))
    return drift + rng.uniform(0.004, 0.03) * dsp.smooth_noise(rng, frame_count, rng.uniform(2, 8))


def _add_effort(rng: Generator, voice: Utterance, brightness: float = 1.0) -> Utterance:
    """Tilt the spectrum towards EFFORT_SPECTRUM_DB, compress the vowels' levels, and attenuate the consonants."""
    vowels, level_db = voice.vowel_weight, voice.level_db
    shape = dsp.db_to_gains(2 * (voice.envelope_db - level_db[:, None]))
    actual_db = 10 * np.log10(np.average(shape, axis=0, weights=vowels) + 1e-12)
    target_db = np.interp(BINS_HZ / brightness, BINS_HZ, EFFORT_SPECTRUM_DB) + dsp.sample_eq_db(rng, 2.5)
    target_db += dsp.make_slope_db(rng.normal(0, 1.5), 800)
    # Smooth the correction, so that the speaker's formants are kept.
    octaves = np.log2(BINS_HZ + 250)
    kernel = np.exp(-0.5 * ((octaves[:, None] - octaves) / 0.3) ** 2) / (BINS_HZ + 250)
    correction_db = kernel @ (target_db - actual_db) / kernel.sum(axis=1)
    correction_db = np.clip(correction_db - correction_db[BINS_HZ == 800], -25, 22) * rng.uniform(0.6, 1)
    below_peak_db = np.minimum(level_db.max() - level_db, 15)
    boost_db = vowels * below_peak_db * rng.uniform(0.1, 0.8) - (1 - voice.voicing) * rng.uniform(2, 12)
    change_db = np.outer(0.3 + 0.7 * voice.voicing, correction_db) + boost_db[:, None]
    return replace(voice, envelope_db=voice.envelope_db + change_db.astype(np.float32))
