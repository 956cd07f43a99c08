"""Checks `level_floor_dbfs` against the live audio of one input."""

from collections import defaultdict
from dataclasses import replace

from detector.audio.source import Block
from detector.core.level import SILENCE_DBFS
from detector.core.pipeline import Pipeline, ScoredSteps
from detector.daemon.detection.audio_input import AudioInput
from detector.daemon.doctor.check_result import CheckResult
from detector.daemon.remote_control.effective_config import EffectiveConfig
from detector.daemon.self_test.model_check import ScoreSequence

MAX_FLOOR_MARGIN_DB = 10.0  # above the loudest step; a calibrated floor is at the level of talk, a little above a ride
SUBJECT = "floor"


class LevelFloorCheck:
    def __init__(self, audio_input: AudioInput, config: EffectiveConfig) -> None:
        self._audio_input = audio_input
        self._description = config.model.description
        self._rules = list(config.rules.values())
        self._batches: dict[int, list[ScoredSteps]] = defaultdict(list)
        self._pipeline = Pipeline(config.model.create_stream(len(self._rules)), config.rule)
        self._pipeline.on_scores = lambda steps: self._batches[steps.microphone].append(steps)

    def push(self, block: Block) -> None:
        if not self._audio_input.can_continue_stream(block):
            for microphone in self._audio_input.end_stream():
                self._pipeline.interrupt(microphone)
        for microphone, samples in self._audio_input.preprocess_block(block, self._pipeline.rate_hz).items():
            if self._rules[microphone].level_floor_dbfs > SILENCE_DBFS:
                self._pipeline.feed_audio(microphone, samples)
        self._pipeline.process_pending_audio()

    def get_result(self, microphone: int, label: str) -> CheckResult | None:
        """Return None if `microphone` has no floor. `label` names it in the result."""
        if not self._batches[microphone]:
            return None
        rule = self._rules[microphone]
        scores = ScoreSequence.from_batches(self._description, self._batches[microphone])
        peak_dbfs = float(scores.levels_dbfs.max())
        summary = f"{label}: level_floor_dbfs is {rule.level_floor_dbfs:g}, and the input peaks at {peak_dbfs:.0f} dBFS"
        if scores.detect_shouts(replace(rule, level_floor_dbfs=SILENCE_DBFS)) and not scores.detect_shouts(rule):
            return CheckResult("FAIL", SUBJECT, f"{summary}, so a shout was muted; lower the floor")
        if rule.level_floor_dbfs <= peak_dbfs:
            return CheckResult("ok", SUBJECT, summary)
        remedy = "lower the floor, or shout in the carriage while this check listens"
        is_muted = rule.level_floor_dbfs > peak_dbfs + MAX_FLOOR_MARGIN_DB
        return CheckResult("FAIL" if is_muted else "warn", SUBJECT, f"{summary}, so all of it is muted; {remedy}")
