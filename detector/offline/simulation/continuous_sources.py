"""Negative sound sources that continue for minutes, and that must not raise an alarm."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from detector.core.types import FloatArray
from detector.offline.simulation import dsp, noise_events, vocoder, voice_groups, voice_styles
from detector.offline.simulation.dsp import FRAMES_PER_S
from detector.offline.simulation.formant_synthesis import synthesise_syllables

CORPUS_LABELS = ("speech", "excited", "laugh", "baby", "sing", "announcement", "squeal")
MAX_CLIP_DURATION_S = 6


@dataclass(frozen=True)
class VoiceSource:
    """Samples clips from `recordings`, and synthesises those whose label it lacks."""

    rng: Generator
    recordings: Mapping[str, Sequence[FloatArray]]

    def sample_clip(self, label: str, synthesise: Callable[[Generator], FloatArray]) -> FloatArray:
        if label in self.recordings:
            return dsp.crop_random(self.rng, dsp.choose_random(self.rng, self.recordings[label]), MAX_CLIP_DURATION_S)
        return synthesise(self.rng)

    def sample_speech(self) -> FloatArray:
        return self.sample_clip(dsp.choose_random(self.rng, ("speech", "excited")), _synthesise_speech)

    def sample_speech_or_laugh(self) -> FloatArray:
        return self.sample_speech() if self.rng.random() < 0.6 else self.sample_clip("laugh", _synthesise_laugh)

    def sample_child(self) -> FloatArray:
        return voice_styles.render_child(self.rng, vocoder.analyse_utterance(self.sample_speech_or_laugh()))

    def sample_song(self) -> FloatArray:
        return self.sample_clip("sing", lambda rng: voice_styles.render_song(rng, synthesise_syllables(rng, 2.5)))


SOURCES: dict[str, Callable[[VoiceSource], FloatArray]] = {  # the keys are the choices of `simulate --amid`
    "busker": lambda voices: voice_groups.arrange_accompanied_song(voices.rng, voices.sample_song),
    "baby": lambda voices: voices.sample_clip("baby", _synthesise_baby_cry),
    "party": lambda voices: voice_groups.arrange_chatter(voices.rng, voices.sample_speech_or_laugh),
    "children": lambda voices: voice_groups.arrange_chatter(voices.rng, voices.sample_child),
    "crowd": lambda voices: voice_groups.arrange_cheer(voices.rng, voices.sample_speech),
    "chant": lambda voices: voice_groups.arrange_chant(voices.rng, voices.sample_speech),
    "announcements": lambda voices: noise_events.apply_loudspeaker(
        voices.rng, voices.sample_clip("announcement", _synthesise_speech)
    ),
    "curves": lambda voices: voices.sample_clip("squeal", noise_events.synthesise_squeal),
}


def _synthesise_speech(rng: Generator) -> FloatArray:
    return voice_styles.render_talk(rng, synthesise_syllables(rng, rng.uniform(1.5, 3)))


def _synthesise_laugh(rng: Generator) -> FloatArray:
    """Synthesise breathy pulses of one vowel, at about 5 Hz, with falling pitch."""
    voice = _synthesise_vowel(rng, rng.uniform(0.8, 1.8))
    progress = np.linspace(0, 1, len(voice))
    pulses = np.sin(np.pi * rng.uniform(4.2, 5.8) * np.arange(len(voice)) / FRAMES_PER_S) ** 4
    pitch_hz = voice.mean_pitch_hz * rng.uniform(1.4, 2) * 2 ** (0.15 * pulses - 0.4 * progress)
    envelope_db = voice.envelope_db + (25 * pulses - 8 * progress)[:, None]
    voice = replace(voice, pitch_hz=pitch_hz, voicing=0.9 * pulses, envelope_db=envelope_db)
    return vocoder.render_utterance(rng, voice, 0.2)


def _synthesise_baby_cry(rng: Generator) -> FloatArray:
    """Repeat a cry with a rising and falling pitch, from a vocal tract half as long as an adult's."""
    voice = _synthesise_vowel(rng, rng.uniform(0.5, 1.1)).shift_formants(rng.uniform(1.7, 2))
    contour = np.sin(np.linspace(0.2, np.pi - 0.1, len(voice)))
    pitch_hz = rng.uniform(330, 420) * 2 ** (0.35 * contour + 0.03 * dsp.smooth_noise(rng, len(voice), 6))
    voice = replace(voice, pitch_hz=pitch_hz, voicing=np.ones(len(voice)))
    audio = dsp.apply_fade(vocoder.render_utterance(rng, voice, rng.uniform(0, 0.3)), 0.08, 0.12)
    return voice_groups.arrange_repetition(rng, lambda: np.pad(audio, (0, dsp.seconds_to_samples(0.2))))


def _synthesise_vowel(rng: Generator, duration_s: float) -> vocoder.Utterance:
    voice = synthesise_syllables(rng, 0.3, open_vowels=True)
    peak_frame = min(int(voice.vowel_weight.argmax()) + 2, len(voice) - 4)
    return voice.crop_frames(peak_frame, peak_frame + 3).stretch_time(np.full(3, duration_s * FRAMES_PER_S / 2))
