"""Runs one continuous audio stream, at any sample rate, through the daemon's pipeline."""

import math

from detector.audio.preprocessor import Preprocessor
from detector.core.pipeline import Pipeline, PipelineEvent
from detector.core.types import FloatArray

BLOCK_DURATION_S = 20.48
MAX_BLOCK_SAMPLES = 1 << 20  # over all channels


class AudioStream:
    def __init__(self, pipeline: Pipeline, rate_hz: int, channels: int) -> None:
        self._pipeline = pipeline
        self._preprocessor = Preprocessor(rate_hz, channels, pipeline.rate_hz)
        self.channels = channels
        self.block_samples = min(round(BLOCK_DURATION_S * rate_hz), MAX_BLOCK_SAMPLES // channels)
        """The best block length. Longer blocks are no faster, and use more memory."""
        self._start_sample = pipeline.get_sample_count()
        self._input_count = 0

    def count_samples_to_next_event(self) -> int:
        """Return how many more samples `push` must receive before it can return a shout event."""
        model_count = self._pipeline.get_next_event_sample() - self._start_sample
        return math.floor(model_count * self._preprocessor.rate_hz / self._pipeline.rate_hz) - self._input_count

    def push(self, samples: FloatArray) -> list[PipelineEvent]:
        """Process (samples, channels), and return the new events."""
        self._input_count += len(samples)
        return self._pipeline.push(self._preprocessor.push(samples))

    def flush(self) -> list[PipelineEvent]:
        """Score the buffered audio, and end the open events."""
        return self._pipeline.push(self._preprocessor.flush()) + self._pipeline.interrupt()
