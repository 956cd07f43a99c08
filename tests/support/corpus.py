"""A tiny synthetic corpus, and a training recipe for it."""

import numpy as np
import soundfile

from detector.offline.simulation import dsp, noise_events, voice_styles
from detector.offline.simulation.formant_synthesis import synthesise_syllables
from tests.support import audio

RECIPE = """
version: tiny
held_out_share: 0.3
voice:
  {steps: 60, scenes_per_step: 3, scenes: 75, channels: [8, 8, 8, 8], lstm_units: 16, bed_minutes: 1,
   learning_rate: 0.01, masked_share: 0.3, band_shift: 1}
pooled: {units: 8, scenes_per_step: 1, scenes: 25, weights: {screams: 1, talk: 2}}
environment: {steps: 3, rides_per_step: 2, rides: 1, lstm_units: 8}
severity: {steps: 3, episodes_per_step: 4, episodes: 2, lstm_units: 8}
rule: {threshold: 0.9, release: 0.15, vote_s: 0.12, hold_s: 4, alarm_evidence_s: 3.5, alarm_threshold: 0.7}
sounds:
  screams: {kind: scream, weight: 2, labels: scream, snr_db: [15, 25]}
  shouts: {kind: shout, weight: 0.2, labels: speech, style: shout, clips: 4}
  talk: {kind: speech, weight: 1, lasting_weight: 1, labels: speech}
  party: {kind: crowd, weight: 0, lasting_weight: 0.2, arrangement: chatter, voices: talk, clips: 1}
  panic: {kind: scream, weight: 0.2, arrangement: panic, voices: screams, clips: 1}
  knocks: {kind: background, weight: 1, synthesiser: knock, clips: 4}
"""


def write_corpus(directory):
    rng, rows = np.random.default_rng(0), ["file,label"]
    generators = {
        "scream": audio.make_scream,
        "speech": lambda _: voice_styles.render_talk(rng, synthesise_syllables(rng, 1.5)),
        "ride": lambda index: audio.make_ride(2, index),
        "rir": lambda _: noise_events.synthesise_impulse_response(rng),
    }
    for label, generate_clip in generators.items():
        for index in range(12):
            soundfile.write(directory / f"{label}{index}.flac", dsp.normalise_peak(generate_clip(index)), 16_000)
            rows.append(f"{label}{index}.flac,{label}")
    (directory / "clips.csv").write_text("\n".join(rows))
    (directory / "recipe.yaml").write_text(RECIPE)
    return directory
