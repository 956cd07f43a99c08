"""Baseline detectors on a 48 kHz microphone, each run as a separate process. They publish nothing.

Usage: baselines.py plain|silero MODEL_FILE
"""

import os
import queue
import sys

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": "1"}

import numpy as np
import sounddevice
import soxr


def create_session(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def create_lstm_baseline(path):
    """Run python_speech_features and the thesis's LSTM once per 10 ms frame."""
    from python_speech_features import mfcc

    session, state = create_session(path), np.zeros((1, 2, 256), np.float32)

    def process_window(window):
        nonlocal state
        frame = mfcc(window, numcep=40, nfilt=40, lowfreq=50, winfunc=np.hanning).astype(np.float32)
        state = session.run(None, {"mfcc": frame[None], "trunk": state})[-1]

    return process_window, 400, 160


def create_silero_baseline(path):
    session, state, rate_hz = create_session(path), np.zeros((2, 1, 128), np.float32), np.array(16_000)

    def process_window(window):
        nonlocal state
        state = session.run(None, {"input": window[None], "state": state, "sr": rate_hz})[1]

    return process_window, 576, 512


def run_capture_loop(process_window, window_samples, hop_samples):
    blocks, resampler, audio = queue.Queue(), soxr.ResampleStream(48_000, 16_000, 1), np.zeros(0, np.float32)
    with sounddevice.InputStream(
        48_000,
        3 * hop_samples,
        "pulse",
        1,
        latency=max(3 * hop_samples / 16_000, 0.06),
        callback=lambda block, *_: blocks.put(block[:, 0].copy()),
    ):
        print("listening", flush=True)
        while True:
            audio = np.concatenate([audio, resampler.resample_chunk(blocks.get())])
            while len(audio) >= window_samples:
                process_window(audio[:window_samples])
                audio = audio[hop_samples:]


if __name__ == "__main__":
    run_capture_loop(*{"plain": create_lstm_baseline, "silero": create_silero_baseline}[sys.argv[1]](sys.argv[2]))
