"""Writes the recording with which a box checks its model and its rule.

Usage: `python -m detector.offline.model_check_audio detector/daemon/self_test/model_check_audio.wav`. The timing must
match the constants in detector/daemon/self_test/model_check.py.
"""

import sys

import numpy as np
import soundfile

from detector.core.types import FloatArray, Sound
from detector.offline.simulation import dsp, noise_events
from detector.offline.simulation.mixing import apply_reverb, mix_at_snr, synthesise_vocalisation
from detector.offline.simulation.ride import simulate_ride

SEED = 1  # this quarrel reaches alarm under about the same rules as recorded quarrels do
RIDE_DBFS = -45
SNR_DB = 15
BACKGROUND_DURATION_S = 2.0
VOCALISATION_INTERVAL_S = 1.9
MAX_VOCALISATION_DURATION_S = 1.5
SOUNDS: tuple[Sound, ...] = ("shout", "scream") * 4


def synthesise_check_audio() -> FloatArray:
    duration_s = BACKGROUND_DURATION_S + len(SOUNDS) * VOCALISATION_INTERVAL_S
    ride = simulate_ride(np.random.default_rng(SEED), duration_s)
    audio = dsp.normalise_band_power(ride.audio) * dsp.db_to_gain(RIDE_DBFS)
    rng = np.random.default_rng(SEED)
    impulse_response = noise_events.synthesise_impulse_response(rng)
    for index, sound in enumerate(SOUNDS):
        vocalisation = apply_reverb(synthesise_vocalisation(rng, sound, MAX_VOCALISATION_DURATION_S), impulse_response)
        mix_at_snr(audio, vocalisation, BACKGROUND_DURATION_S + index * VOCALISATION_INTERVAL_S, SNR_DB)
    return audio


if __name__ == "__main__":
    soundfile.write(sys.argv[1], synthesise_check_audio(), dsp.RATE_HZ, "PCM_16")
