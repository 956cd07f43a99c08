"""Samples -> MFCCs -> scores -> events. The events do not depend on how the audio is split into blocks."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np

from detector.core.channel_masking import MaskedChannelScorer
from detector.core.feature_batch import FeatureBatch, compute_feature_batch, concatenate_batches
from detector.core.features import FeatureExtractor
from detector.core.level import DIGITAL_SILENCE_THRESHOLD_DBFS, SILENCE_POWER, power_to_db
from detector.core.model_protocol import StepOutputs, StreamingModel
from detector.core.phase_decoder import PhaseChange, PhaseDecoder
from detector.core.shout_tracker import Shout, ShoutRule, ShoutTracker
from detector.core.types import PHASES, FloatArray

MAX_BATCH_STEPS = 512  # more are no faster, and use more memory
FEATURE_HISTORY_S = 4.0  # to warm up a replacement network

PipelineEvent = Shout | PhaseChange
Timer = Callable[[str], AbstractContextManager[object]]


@dataclass(frozen=True)
class ScoredSteps:
    """One microphone's features, and a row of scores for each consecutive step from `start_sample`."""

    start_sample: int
    mfcc: FloatArray
    voice: FloatArray
    environment: FloatArray
    task: FloatArray
    details: FloatArray
    level_dbfs: FloatArray
    microphone: int = 0


class _MicrophoneState:
    """The state of one microphone, except the network's recurrent state."""

    def __init__(self, network: StreamingModel, rule: ShoutRule) -> None:
        self._rate_hz = network.features.sample_rate_hz
        self.shout_tracker = ShoutTracker(rule, self._rate_hz, network.step_samples)
        self.phase_decoder = PhaseDecoder(self._rate_hz, network.step_samples)
        self.sample_count = 0
        self.clear_buffers()

    def clear_buffers(self) -> None:
        # (channels, samples): the next frame's left context, then the pending samples. No channels after a gap.
        self.audio: FloatArray = np.empty((0, 0), np.float32)
        self.pending_samples = 0
        self.channel_scorer: MaskedChannelScorer | None = None
        self.history: deque[ScoredSteps] = deque()

    def detect_events(self, steps: ScoredSteps) -> list[PipelineEvent]:
        self.history.append(steps)
        while self.history[0].start_sample < steps.start_sample - FEATURE_HISTORY_S * self._rate_hz:
            self.history.popleft()
        events: list[PipelineEvent] = [*self.phase_decoder.push(steps.start_sample, steps.environment)]
        events += self.shout_tracker.push(steps.start_sample, steps.voice[:, 0], steps.level_dbfs, steps.details)
        return sorted(events, key=lambda event: event.at_sample)


class Pipeline:
    """Detects events on one or more microphones, which are batched into one call of the network.

    `timer` is entered around each stage with the stage's name, and `on_scores` receives every batch of scores.

    A single channel needs only its shout scores while they are low. The rest of the work is then done once for each
    `max_deferred_steps`, which delays phase changes but no shout event. The network and the rule must not change then.
    """

    def __init__(
        self,
        network: StreamingModel,
        rule: ShoutRule,
        timer: Timer = nullcontext,
        on_scores: Callable[[ScoredSteps], None] = lambda _: None,
    ) -> None:
        self._network = network
        self._extractor = FeatureExtractor(network.features)
        self._timer = timer
        self.on_scores = on_scores
        self.max_deferred_steps = 0
        self._batches: list[tuple[FeatureBatch, StepOutputs]] = []  # whose scores are incomplete
        self._deferred_scores: list[float] = []
        self.rate_hz = network.features.sample_rate_hz
        self.step_samples = network.step_samples
        self.microphone_count = network.microphone_count
        self._states = [_MicrophoneState(network, rule) for _ in range(network.microphone_count)]

    def get_sample_count(self, microphone: int = 0) -> int:
        return self._states[microphone].sample_count

    def get_next_event_sample(self, microphone: int = 0) -> int:
        """Return the sample count before which no shout event can occur, so that scoring may be deferred until then."""
        state = self._states[microphone]
        # A masked channel has ticks of its own.
        danger_steps = 1 if state.channel_scorer else self._network.count_steps_to_tick(microphone)
        scored_sample = state.sample_count - state.pending_samples
        return state.shout_tracker.get_next_event_sample(scored_sample, self._deferred_scores, danger_steps)

    def set_rule(self, microphone: int, rule: ShoutRule) -> None:
        """Apply `rule` to `microphone`. An open event continues."""
        self._states[microphone].shout_tracker.set_rule(rule)

    def validate_network(self, network: StreamingModel) -> None:
        """Raise ValueError unless `network` can replace the current one. Thread-safe."""
        if (network.features.sample_rate_hz, network.step_samples) != (self.rate_hz, self.step_samples):
            raise ValueError("the model has another sample rate or step; set it in the box's own file, and restart")
        if network.microphone_count != self.microphone_count:
            raise ValueError(f"microphone_count is {network.microphone_count}; expected {self.microphone_count}")

    def set_network(self, network: StreamingModel) -> None:
        """Switch to `network`, warmed up on the feature history if its features are the same. Open events continue."""
        self.validate_network(network)
        has_same_features = network.features == self._network.features
        self._network = network
        self._extractor = FeatureExtractor(network.features)
        for microphone, state in enumerate(self._states):
            state.channel_scorer = None
            if not has_same_features:
                state.history.clear()
                length = self._context_samples + state.pending_samples
                state.audio = np.pad(state.audio, ((0, 0), (max(length - state.audio.shape[1], 0), 0)))[:, -length:]
            elif state.history:
                network.compute_scores(np.concatenate([steps.mfcc for steps in state.history])[None], [microphone])

    def push(self, samples: FloatArray) -> list[PipelineEvent]:
        """Feed and process `samples` for a single microphone."""
        self.feed_audio(0, samples)
        return [event for _, event in self.process_pending_audio()]

    def feed_audio(self, microphone: int, samples: FloatArray) -> None:
        """Buffer (samples, channels) at the model's rate. The channel count may change only after `interrupt`."""
        state = self._states[microphone]
        if not len(state.audio):
            state.audio = np.zeros((samples.shape[1], self._context_samples), np.float32)
        state.audio = np.concatenate([state.audio, samples.T], axis=1, dtype=np.float32)
        state.pending_samples += len(samples)
        state.sample_count += len(samples)

    def process_pending_audio(self) -> list[tuple[int, PipelineEvent]]:
        """Score every complete buffered step, and return (microphone, event) pairs."""
        events = []
        while microphones := self._get_ready_microphones():
            with self._timer("features"):
                features = self._pop_features(microphones)
            with self._timer("inference"):
                outputs = self._network.compute_step_outputs(features.mfcc, microphones)
                self._batches.append((features, outputs))
                if self._try_defer_batch(features, outputs):
                    continue
                scored_steps = self._complete_scores()
            with self._timer("vote"):
                events += self._detect_events(scored_steps)
        return events

    def interrupt(self, microphone: int = 0) -> list[PipelineEvent]:
        """End the open events of `microphone` and reset its state, at a long gap or at the end of the audio."""
        events = [event for _, event in self._detect_events(self._complete_scores())] if self._batches else []
        state = self._states[microphone]
        state.clear_buffers()
        self._network.reset(microphone)
        if ended_shout := state.shout_tracker.interrupt(state.sample_count):
            events.append(ended_shout)
        return [*events, *state.phase_decoder.interrupt(state.sample_count)]

    @property
    def _context_samples(self) -> int:
        """The samples before a step that its first frame needs, including one for the pre-emphasis."""
        return self._network.features.left_context_samples + 1

    def _get_ready_microphones(self) -> list[int]:
        return [index for index, state in enumerate(self._states) if state.pending_samples >= self.step_samples]

    def _pop_features(self, microphones: list[int]) -> FeatureBatch:
        states = [self._states[microphone] for microphone in microphones]
        pending_steps = min(state.pending_samples for state in states) // self.step_samples
        step_count = min(pending_steps, max(MAX_BATCH_STEPS // len(states), 1))
        start_samples = [state.sample_count - state.pending_samples for state in states]
        blocks = [self._pop_audio(state, step_count * self.step_samples) for state in states]
        return compute_feature_batch(self._extractor, microphones, start_samples, blocks)

    def _try_defer_batch(self, features: FeatureBatch, outputs: StepOutputs) -> bool:
        if not self.max_deferred_steps or self.microphone_count > 1 or len(features.mel) > 1:
            return False
        scores = self._deferred_scores
        scores += outputs["voice"][0, :, 0].tolist()
        return len(scores) < self.max_deferred_steps and self._states[0].shout_tracker.is_idle_during(scores)

    def _complete_scores(self) -> list[ScoredSteps]:
        batches, self._batches, self._deferred_scores = self._batches, [], []
        (microphones, start_samples, channel_slices, mel, voice_power, mfcc), outputs = concatenate_batches(batches)
        scores = self._network.complete_scores(outputs, microphones)
        power_by_step = voice_power.reshape(len(voice_power), scores.voice.shape[1], -1)
        levels_dbfs = power_to_db(power_by_step.sum(axis=2) / power_by_step.shape[2] + SILENCE_POWER)
        scored_steps = []
        for row, (index, channels) in enumerate(zip(microphones, channel_slices, strict=True)):
            voice, environment, task, details = (output[row] for output in scores)
            level = self._combine_channels(self._states[index], mel[channels], levels_dbfs[channels], voice, details)
            if min(level.tolist()) <= DIGITAL_SILENCE_THRESHOLD_DBFS:  # it must not be classified as `standby`
                has_signal = level[:, None] > DIGITAL_SILENCE_THRESHOLD_DBFS
                environment = np.where(has_signal, environment, 1 / len(PHASES))
            scored_steps.append(
                ScoredSteps(start_samples[row], mfcc[row], voice, environment, task, details, level, index)
            )
        return scored_steps

    def _detect_events(self, scored_steps: list[ScoredSteps]) -> list[tuple[int, PipelineEvent]]:
        events = []
        for steps in scored_steps:
            self.on_scores(steps)
            events += [(steps.microphone, event) for event in self._states[steps.microphone].detect_events(steps)]
        return events

    def _pop_audio(self, state: _MicrophoneState, sample_count: int) -> FloatArray:
        block = state.audio[:, : self._context_samples + sample_count]
        state.audio = state.audio[:, sample_count:]
        state.pending_samples -= sample_count
        return block

    def _combine_channels(
        self, state: _MicrophoneState, mel: FloatArray, levels_dbfs: FloatArray, voice: FloatArray, details: FloatArray
    ) -> FloatArray:
        """Return the microphone's level in dBFS, and update `voice` and `details` in place for masked channels."""
        if len(mel) == 1:
            return levels_dbfs[0]
        level_dbfs = levels_dbfs.max(axis=0)
        state.channel_scorer = state.channel_scorer or MaskedChannelScorer(self._network, self._extractor, len(mel))
        state.channel_scorer.update_scores(mel, levels_dbfs, voice, details, level_dbfs)
        return level_dbfs
