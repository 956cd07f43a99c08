"""Prevents noise or playback on one channel from masking a shout on another channel of the same microphone.

The interfering channel cannot be identified immediately, so no channel is dropped. A masked channel is scored
separately as well as in the mix, and the higher score is used.
"""

from collections import deque
from functools import cache
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from detector.core.features import SILENT_BAND_POWER, FeatureExtractor
from detector.core.model_protocol import StreamingModel
from detector.core.types import DETAIL_NAMES, FloatArray

BAND_GROUP_COUNT = 4  # wide enough that the independent noise of two capsules averages out within a step
SPREAD_RATIO = 2.5  # 4 dB, of the mix's excess over a channel between band groups; a gain alone has no spread
MASKING_RATIO = 8.0  # 9 dB; this excess in any band group masks the channel regardless of the spread
WARM_UP_STEPS = 100  # of history that the network processes when a channel is activated
UNPLUGGED_THRESHOLD_DBFS = -90.0
ONSET_THRESHOLD_DBFS = -80.0
ACTIVATION_STEPS = 6  # masked steps before a channel is scored separately
HOLD_STEPS = 250  # of separate scoring after the last masked step
MASKED_STEP_WEIGHT = 10  # unmasked steps that cancel one masked step, because crackle is intermittent
ACTIVATION_COUNT = ACTIVATION_STEPS * MASKED_STEP_WEIGHT
MIN_LEVEL_SCORE_RATIO = 0.5  # of the highest score; the loudest signal that reaches it gives the level
DANGER_INDEX = DETAIL_NAMES.index("danger")


class MaskedChannelScorer:
    """Scores the masked channels of one microphone separately."""

    def __init__(self, network: StreamingModel, extractor: FeatureExtractor, channel_count: int) -> None:
        self._network = network.create_stream(channel_count)
        self._extractor = extractor
        self._masking_counters = [0] * channel_count
        self._remaining_steps = [0] * channel_count
        self._mel_history: deque[FloatArray] = deque()  # batches of (channels, frames, bands)
        self._history_frame_count = 0
        self._previous_levels_dbfs: FloatArray = np.zeros((channel_count, 1), np.float32)

    def update_scores(
        self,
        mel: FloatArray,
        channel_levels_dbfs: FloatArray,
        voice: FloatArray,
        details: FloatArray,
        level_dbfs: FloatArray,
    ) -> None:
        """Overwrite the mix's `voice`, `details` and `level_dbfs` at each step where a masked channel scores higher."""
        frames_per_step = mel.shape[1] // len(voice)
        self._append_history(mel, WARM_UP_STEPS * frames_per_step)
        is_playback_onset = self._find_playback_onsets(channel_levels_dbfs)
        is_masked = _find_masked_steps(mel, channel_levels_dbfs, is_playback_onset)
        if not (is_masked.any() or any(self._masking_counters) or any(self._remaining_steps)):  # fast path
            return
        increments = np.where(is_masked, np.where(is_playback_onset, ACTIVATION_COUNT, MASKED_STEP_WEIGHT), -1)
        start_step = 0
        previous_channels = self._get_active_channels()
        for channels, run in groupby(map(self._advance_counters, increments.T.tolist())):
            steps = slice(start_step, start_step + len(list(run)))
            start_step = steps.stop
            frames = slice(steps.start * frames_per_step, steps.stop * frames_per_step)
            if new_channels := sorted(set(channels) - set(previous_channels)):
                self._warm_up_channels(new_channels, mel.shape[1] - frames.start, WARM_UP_STEPS * frames_per_step)
            previous_channels = channels
            if not channels:
                continue
            scores = self._network.compute_scores(self._extractor.compute_mfcc(mel[channels, frames]), channels)
            level_dbfs[steps] = _select_levels(
                np.vstack([voice[steps, 0], scores.voice[:, :, 0]]),
                np.vstack([level_dbfs[steps], channel_levels_dbfs[channels, steps]]),
            )
            for channel_voice, channel_details in zip(scores.voice, scores.details, strict=True):
                is_higher = channel_voice[:, 0] > voice[steps, 0]
                mixed_danger, channel_danger = details[steps, DANGER_INDEX], channel_details[:, DANGER_INDEX]
                danger = np.maximum(mixed_danger, channel_danger)
                np.copyto(voice[steps], channel_voice, where=is_higher[:, None])
                np.copyto(details[steps], channel_details, where=is_higher[:, None])
                details[steps, DANGER_INDEX] = danger

    def _find_playback_onsets(self, levels_dbfs: FloatArray) -> NDArray[np.bool_]:
        """Return a (channels, steps) mask of the live channels at each step where another one ends its silence.

        A playback channel is silent between its sounds, whereas a capsule always has the carriage's noise.
        """
        previous_dbfs = np.concatenate([self._previous_levels_dbfs, levels_dbfs[:, :-1]], axis=1)
        self._previous_levels_dbfs = levels_dbfs[:, -1:]
        was_silent = previous_dbfs <= UNPLUGGED_THRESHOLD_DBFS
        if not was_silent.any():
            return was_silent
        return ~was_silent & (was_silent & (levels_dbfs > ONSET_THRESHOLD_DBFS)).any(axis=0)

    def _append_history(self, mel: FloatArray, min_frame_count: int) -> None:
        """Retain `mel` and at least `min_frame_count` frames before it."""
        while self._mel_history and self._history_frame_count - self._mel_history[0].shape[1] >= min_frame_count:
            self._history_frame_count -= self._mel_history.popleft().shape[1]
        self._mel_history.append(mel)
        self._history_frame_count += mel.shape[1]

    def _warm_up_channels(self, channels: list[int], pending_frame_count: int, frame_count: int) -> None:
        """Reset the state of `channels`, and process the `frame_count` frames before the newest `pending_frame_count`.

        From a reset state, the network misses a shout that has already begun.
        """
        for channel in channels:
            self._network.reset(channel)
        history = np.concatenate([mel[channels] for mel in self._mel_history], axis=1)
        mfcc = self._extractor.compute_mfcc(history[:, -pending_frame_count - frame_count : -pending_frame_count])
        self._network.compute_scores(mfcc, channels)

    def _advance_counters(self, increments: list[int]) -> list[int]:
        """Add one step's `increments` to the counters, and return the channels to score separately."""
        for channel, increment in enumerate(increments):
            self._masking_counters[channel] = min(max(self._masking_counters[channel] + increment, 0), ACTIVATION_COUNT)
            if self._masking_counters[channel] == ACTIVATION_COUNT:
                self._remaining_steps[channel] = HOLD_STEPS
            elif self._remaining_steps[channel]:
                self._remaining_steps[channel] -= 1
        return self._get_active_channels()

    def _get_active_channels(self) -> list[int]:
        return [channel for channel, step_count in enumerate(self._remaining_steps) if step_count]


def _select_levels(scores: FloatArray, levels_dbfs: FloatArray) -> FloatArray:
    """Return for each step the highest of `levels_dbfs` among the high `scores`. Both are (signals, steps).

    The highest score alone may be that of faint crosstalk, whose level would put the shout below `level_floor_dbfs`.
    """
    is_low_score = scores < MIN_LEVEL_SCORE_RATIO * scores.max(axis=0)
    return np.max(levels_dbfs, axis=0, where=~is_low_score, initial=-np.inf)


def _find_masked_steps(
    mel: FloatArray, levels_dbfs: FloatArray, is_playback_onset: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Return a (channels, steps) mask of where the mix is much louder than a channel, or has another spectrum.

    A channel is omitted if the previous one is masked, has the same spectrum and is about as loud or louder.
    """
    channel_count, frame_count, band_count = mel.shape
    frames_per_step = frame_count // levels_dbfs.shape[1]
    weights = _build_group_weights(frames_per_step, band_count)
    powers = weights @ mel.reshape(channel_count, -1, frames_per_step * band_count).mT + SILENT_BAND_POWER
    ratios = powers.sum(axis=0) / powers  # `channel_count` times the ratio of the mix to each channel
    limits = np.minimum(np.maximum(ratios.min(axis=1), channel_count) * SPREAD_RATIO, channel_count * MASKING_RATIO)
    is_masked = ((ratios.max(axis=1) > limits) | is_playback_onset) & (levels_dbfs > UNPLUGGED_THRESHOLD_DBFS)
    if channel_count > 2 and is_masked.any():
        adjacent_ratios = powers[1:] / powers[:-1]
        is_duplicate = adjacent_ratios.max(axis=1) < np.minimum(adjacent_ratios.min(axis=1), 1) * SPREAD_RATIO
        is_masked[1:] &= ~(is_masked[:-1] & is_duplicate)
    return is_masked


@cache
def _build_group_weights(frames_per_step: int, band_count: int) -> FloatArray:
    """Return the (groups, frames * bands) matrix that sums the mel powers of one step by band group."""
    group_count = min(BAND_GROUP_COUNT, band_count)
    groups = np.arange(band_count) * group_count // band_count
    return np.tile(groups == np.arange(group_count)[:, None], frames_per_step).astype(np.float32)
