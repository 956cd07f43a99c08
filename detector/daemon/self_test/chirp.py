"""Generates and plays a short rising tone, and detects it in captured audio.

Run as a program, this module plays the chirp. The daemon runs it as a child process, since an audio driver can hang.
"""

import subprocess
import sys

import numpy as np

from detector.audio.capture.devices import import_sounddevice, list_devices, select_device
from detector.core.types import FloatArray
from detector.errors import InputError

DURATION_S = 0.5
MIN_FREQUENCY_HZ = 500
MAX_FREQUENCY_HZ = 6000
AMPLITUDE = 0.3
PADDING_S = 0.3  # some output devices drop the start and the end of a buffer
MIN_CORRELATION = 0.14  # simulated rides and screams reach 0.07; a reverberant chirp starts at 0.24
PLAYBACK_TIMEOUT_S = 20.0


def generate_chirp(rate_hz: int) -> FloatArray:
    times_s = np.arange(round(DURATION_S * rate_hz)) / rate_hz
    cycles = MIN_FREQUENCY_HZ * times_s + (MAX_FREQUENCY_HZ - MIN_FREQUENCY_HZ) / (2 * DURATION_S) * times_s**2
    return (AMPLITUDE * np.sin(2 * np.pi * cycles) * np.sqrt(np.hanning(len(times_s)))).astype(np.float32)


def compute_chirp_correlation(audio: FloatArray, rate_hz: int) -> float:
    """Return the peak normalised cross-correlation (0 to 1) of the chirp with `audio` of shape (samples, channels)."""
    template = generate_chirp(rate_hz)
    if len(audio) < len(template):
        return 0.0
    frequencies_hz = np.fft.rfftfreq(len(audio), 1 / rate_hz)
    is_in_band = (frequencies_hz >= MIN_FREQUENCY_HZ) & (frequencies_hz <= MAX_FREQUENCY_HZ)
    spectra = np.fft.rfft(audio.T.astype(np.float64)) * is_in_band
    correlations = np.fft.irfft(spectra * np.fft.rfft(template, len(audio)).conj(), len(audio))
    cumulative_energies = np.cumsum(np.fft.irfft(spectra, len(audio)) ** 2, axis=1)
    energies = cumulative_energies[:, len(template) :] - cumulative_energies[:, : -len(template)]
    epsilon = energies.max(initial=0) * 1e-6 + 1e-12  # keeps rounding errors in silence from matching
    norms = np.sqrt((energies + epsilon) * (template @ template))
    return float((np.abs(correlations[:, : -len(template)]) / norms).max(initial=0))


def play_chirp(loudspeaker: str) -> str | None:
    """Play the chirp on the device named `loudspeaker`. Return the error message if that fails."""
    command = [sys.executable, "-P", "-m", __name__, loudspeaker]
    try:
        child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=PLAYBACK_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return "its driver hangs"
    except OSError as error:
        return error.strerror
    return child.stdout.decode(errors="replace").strip() or "the player failed" if child.returncode else None


def _play_on_device(loudspeaker: str) -> None:
    device = select_device(list_devices("output"), loudspeaker)
    padded = np.pad(generate_chirp(device.rate_hz), round(PADDING_S * device.rate_hz))
    sounddevice = import_sounddevice()
    try:
        sounddevice.play(np.tile(padded[:, None], device.channels), device.rate_hz, device=device.index, blocking=True)
    except sounddevice.PortAudioError as error:
        raise InputError(str(error)) from None


if __name__ == "__main__":
    try:
        _play_on_device(sys.argv[1])
    except InputError as playback_error:
        print(playback_error)
        sys.exit(1)
