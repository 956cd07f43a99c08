"""Reads an audio input, and splits it into the microphones that are configured on it."""

import math
import time
from collections.abc import Sequence

from detector.audio.preprocessor import Preprocessor
from detector.audio.source import Block, Source
from detector.audio.url_redaction import redact_input_name
from detector.core.types import FloatArray
from detector.daemon.detection.input_timing import InterarrivalEstimator, LossTracker
from detector.daemon.detection.microphone_health import MIN_FAULT_DURATION_S, MicrophoneHealth
from detector.protocol.problems import MicrophoneProblem as Problem
from detector.protocol.reports import MicrophoneState
from detector.settings.loader import Settings

MAX_BRIDGED_GAP_S = 6.0  # long enough to reopen a device or reconnect to a camera
MAX_BATCH_DURATION_S = 0.5
MAX_AWAITED_DELAY_S = 1.0
BATCH_TIMEOUT_BLOCKS = 1.1


class AudioInput:
    """Treats a source as one stream until its format changes or a gap exceeds MAX_BRIDGED_GAP_S.

    The audio on both sides of a shorter gap is concatenated. Microphones are indexed in the order of the settings.
    """

    def __init__(self, name: str, source: Source, settings: Settings) -> None:
        self.name = redact_input_name(name)
        self._source = source
        self.microphones = {index: config for index, config in enumerate(settings.placements) if config.input == name}
        self._health = {index: MicrophoneHealth(settings.microphone) for index in self.microphones}
        self._interarrival = InterarrivalEstimator(time.monotonic())
        self._losses = LossTracker()
        self._last_block: Block | None = None
        self._preprocessor: Preprocessor | None = None  # None between streams
        self._captured_until = -math.inf
        self.processed_until = -math.inf  # monotonic capture time of the newest preprocessed sample
        self.has_backlog = False
        self.has_ended = False

    def read(self, timeout_s: float) -> Block | None:
        try:
            block = None if self.has_ended else self._source.read(timeout_s)
        except EOFError:
            self.has_ended = True
            return None
        now = time.monotonic()
        if self._source.problem or (block and self._interarrival.get_overdue_s(now) > MIN_FAULT_DURATION_S):
            for health in self._health.values():
                health.record_stall()
        if block:
            self._interarrival.record_block(block.duration_s, now)
        return block

    def read_available_blocks(self, timeout_s: float) -> list[Block]:
        """Wait up to `timeout_s` for one block, and add the buffered ones up to MAX_BATCH_DURATION_S."""
        blocks: list[Block] = []
        duration_s = 0.0
        while duration_s < MAX_BATCH_DURATION_S and (block := self.read(0 if blocks else timeout_s)):
            blocks.append(block)
            duration_s += block.duration_s
        self.has_backlog = duration_s >= MAX_BATCH_DURATION_S
        return blocks

    def is_block_expected(self, now: float) -> bool:
        is_running = not (self.has_ended or self._source.problem)
        return is_running and self._interarrival.get_overdue_s(now) < MAX_AWAITED_DELAY_S

    def is_interrupted(self, now: float) -> bool:
        """Return whether the current stream must end because no more audio has arrived."""
        is_timed_out = self._interarrival.get_overdue_s(now) > MAX_BRIDGED_GAP_S
        return self._preprocessor is not None and (self.has_ended or is_timed_out)

    def can_continue_stream(self, block: Block) -> bool:
        preprocessor = self._preprocessor
        if preprocessor is None:
            return True
        gap_s = block.captured_at - block.duration_s - self._captured_until if block.follows_gap else 0.0
        has_same_format = (preprocessor.rate_hz, preprocessor.channels) == (block.rate_hz, block.channels)
        return has_same_format and gap_s <= MAX_BRIDGED_GAP_S

    def preprocess_block(self, block: Block, model_rate_hz: int) -> dict[int, FloatArray]:
        """Return the samples of `block` at `model_rate_hz`, by microphone index."""
        self._preprocessor = self._preprocessor or Preprocessor(block.rate_hz, block.channels, model_rate_hz)
        samples = self._preprocessor.push(block.samples)
        self._captured_until = block.captured_at
        self.processed_until = block.captured_at - self._preprocessor.delay_s
        return self._split_channels(samples)

    def end_stream(self) -> dict[int, FloatArray]:
        """Return the samples that remain in the preprocessor, by microphone index."""
        if self._preprocessor is None:
            return {}
        remainder = self._preprocessor.flush()
        self._preprocessor = None
        self.processed_until = self._captured_until
        return self._split_channels(remainder)

    def update_health(self, block: Block, now: float) -> None:
        self._losses.record_block(block.duration_s, block.lost_s + block.dropped_s, block.follows_gap, now)
        self._last_block = block
        for index, samples in self._split_channels(block.samples).items():
            self._health[index].push(samples, block.rate_hz)

    def get_microphone_states(self, now: float) -> dict[int, MicrophoneState]:
        states = {}
        input_problems = self._get_input_problems(now)
        for index, config in self.microphones.items():
            health = self._health[index]
            if reason := self._get_stall_reason(config.channel or 1, now):
                states[index] = MicrophoneState(config.name, None, {Problem.STALLED: reason})
            else:
                states[index] = MicrophoneState(config.name, health.level_dbfs, health.get_problems() | input_problems)
        return states

    def _split_channels(self, samples: FloatArray) -> dict[int, FloatArray]:
        """Select each microphone's channels. One whose channel is missing is omitted, and reported as stalled."""
        return {
            index: samples[:, config.channel - 1 : config.channel] if config.channel else samples
            for index, config in self.microphones.items()
            if (config.channel or 1) <= samples.shape[1]
        }

    def _get_stall_reason(self, channel: int, now: float) -> str | None:
        if problem := self._source.problem:
            return problem
        if self._last_block and channel > self._last_block.channels:
            return f"{self.name} has only {self._last_block.channels} channels; check each microphone's `channel`"
        return Problem.STALLED.format_detail() if self._interarrival.get_overdue_s(now) > MIN_FAULT_DURATION_S else None

    def _get_input_problems(self, now: float) -> dict[str, str]:
        problems: dict[str, str] = {}
        block = self._last_block
        if block and block.wrong_format:
            problems[Problem.WRONG_FORMAT] = Problem.WRONG_FORMAT.format_detail(block.wrong_format)
        elif self._losses.has_frequent_losses(now):
            problems[Problem.GAPS] = Problem.GAPS.format_detail()
        if block and block.second_sender:
            problems[Problem.SECOND_SENDER] = Problem.SECOND_SENDER.format_detail(block.second_sender)
        return problems


def read_audio_blocks(
    inputs: Sequence[AudioInput], block_duration_s: float, timeout_s: float
) -> dict[AudioInput, list[Block]]:
    """Read a batch from all `inputs`, so that they share one inference call.

    A single input is awaited for `timeout_s`. With several, no audio waits much longer than `block_duration_s`.
    """
    if len(inputs) == 1:
        blocks = inputs[0].read_available_blocks(timeout_s)
        return {inputs[0]: blocks} if blocks else {}
    batch = {audio_input: blocks for audio_input in inputs if (blocks := audio_input.read_available_blocks(0))}
    now = time.monotonic()
    oldest_captured_at = min([now, *(blocks[0].captured_at for blocks in batch.values())])
    deadline = oldest_captured_at + block_duration_s * BATCH_TIMEOUT_BLOCKS
    for audio_input in [audio_input for audio_input in inputs if audio_input.is_block_expected(now)] or inputs:
        if audio_input not in batch and (
            blocks := audio_input.read_available_blocks(max(deadline - time.monotonic(), 0))
        ):
            batch[audio_input] = blocks
    return batch
