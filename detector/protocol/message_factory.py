"""Creates one box's messages."""

import itertools
import uuid
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import version
from typing import TypedDict

from detector.core.level import DIGITAL_SILENCE_THRESHOLD_DBFS
from detector.protocol import messages
from detector.protocol.codec import Alert, Message, to_json_object
from detector.protocol.field_types import Interval, Time
from detector.protocol.reports import MAX_SCORE_COUNT, AlertContext, MicrophoneState, ShoutReport, StatusFields

ONVIF_TOPIC = "onvif-ej/RuleEngine/AudioDetector/Class/&{source.audio_source}/{source.rule}"  # each value of Source
MAX_DETAIL_LENGTH = 500


class _Header(TypedDict):
    train: str
    carriage: str
    boot: str
    box: str | None
    time: Time
    seq: int


class MessageFactory:
    """Assigns each message the next `seq` of this boot. It is thread-safe."""

    def __init__(
        self,
        prefix: str,
        train: str,
        carriage: str,
        model_version: str,
        *,
        box: str | None = None,
        is_test: bool = False,
    ) -> None:
        self.prefix = prefix
        self.boot = uuid.uuid4().hex[:16]
        self.is_test = is_test
        self._train = train
        self._carriage = carriage
        self._box = box
        self._model_version = model_version
        self._sequence_numbers = itertools.count()
        self._journal_numbers = itertools.count(1)

    def _create_header(self, unix_s: float) -> _Header:
        seq = next(self._sequence_numbers)
        return _Header(
            train=self._train, carriage=self._carriage, boot=self.boot, box=self._box, time=Time(unix_s), seq=seq
        )

    def create_shout(
        self, report: ShoutReport, unix_s: float, context: AlertContext, *, test_event_id: str | None = None
    ) -> Alert:
        """Create the alert for `report`. With `test_event_id`, it has that id and is flagged as a test."""
        onset_s = unix_s - report.age_s
        body = messages.ShoutMessage(
            **self._create_header(unix_s),
            id=test_event_id or f"{self.boot}-{report.event_number}",
            number=None if self.is_test else next(self._journal_numbers),  # a test run has no journal
            test=self.is_test or test_event_id is not None,
            state=report.state,
            severity=report.severity,
            confidence=round(report.confidence, 3),
            duration_s=round(report.duration_s, 2),
            onset=Time(onset_s),
            alarm_time=None if report.alarm_after_s is None else Time(onset_s + report.alarm_after_s),
            level_dbfs=_round_level(report.level_dbfs),
            microphone=report.microphone,
            sound=report.sound,
            amid=report.amid,
            danger=None if report.danger is None else round(float(report.danger), 3),
            scores=tuple(round(float(score), 2) for score in report.scores[-MAX_SCORE_COUNT:]),
            environment=context.environment,
            next_stop=context.next_stop,
            position=context.position,
            quiet=context.quiet,
            interrupted=report.is_interrupted,
            clock_synced=context.clock_synced,
        )
        return Alert(Message.from_body(self.prefix, body), body.id, report.severity == "alarm")

    def create_onvif_event(self, alert: Alert) -> Alert:
        """Convert `alert` to the ONVIF event format of video systems."""
        shout = alert.message.payload
        source = messages.OnvifSource(audio_source=shout["microphone"], rule="shout-detector")
        data = messages.OnvifData(score=shout["confidence"])
        body = messages.OnvifEvent(utc_time=Time(shout["time"]), source=source, data=data)
        topic = f"{self.prefix}/{ONVIF_TOPIC.format(source=source)}"
        return Alert(Message(topic, to_json_object(body)), alert.event_id, alert.is_alarm)

    def create_probe(self, unix_s: float) -> Message:
        return Message.from_body(self.prefix, messages.Probe(**self._create_header(unix_s)))

    def create_replay_result(
        self,
        unix_s: float,
        boot_id: str,
        resent_count: int,
        unrecoverable: Sequence[Interval],
        earlier: tuple[messages.JournalSpan, ...] | None = None,
    ) -> Message:
        header = self._create_header(unix_s)
        body = messages.ReplayResult(
            **header, journal=boot_id, resent=resent_count, gone=tuple(unrecoverable), earlier=earlier
        )
        return Message.from_body(self.prefix, body)

    def create_environment(self, unix_s: float, state: str, confidence: float, source: str) -> Message:
        header = self._create_header(unix_s)
        body = messages.EnvironmentMessage(**header, state=state, confidence=round(confidence, 3), source=source)
        return Message.from_body(self.prefix, body)

    def create_status(
        self,
        unix_s: float,
        state: messages.StatusState,
        problems: Mapping[str, str],
        microphones: Sequence[MicrophoneState] = (),
        fields: StatusFields | None = None,
    ) -> Message:
        """Create a status. `problems` maps each problem code to its detail."""
        fields = fields or StatusFields()
        body = messages.StatusMessage(
            **self._create_header(unix_s),
            state=state,
            problems=tuple(_create_problem(code, detail) for code, detail in sorted(problems.items())),
            versions={"software": _get_software_version(), "model": fields.model_version or self._model_version},
            microphones=tuple(_create_microphone_status(microphone, fields) for microphone in microphones),
            outbox=fields.outbox,
            journal=fields.journal,
            earlier_boots=fields.earlier_boots,
            clock_synced=fields.clock_synced,
            remote_control=fields.remote_control,
            revision=fields.revision,
            refused=fields.refused,
            overrides=fields.overrides,
            detection=fields.detection,
            model=fields.model,
            installed_models=fields.installed_models,
            model_hashes=fields.model_hashes,
            quiet_until=fields.quiet_until,
            certificate_expires=fields.certificate_expires,
            self_test=fields.self_test,
        )
        return Message.from_body(self.prefix, body)


def _create_microphone_status(state: MicrophoneState, fields: StatusFields) -> messages.MicrophoneStatus:
    return messages.MicrophoneStatus(
        name=state.name,
        level_dbfs=_round_level(state.level_dbfs),
        problem=max(state.problems, key=lambda code: messages.Problem(code=code).blocks_detection, default=None),
        detection=fields.microphone_detection.get(state.name),
    )


def _create_problem(code: str, detail: str) -> messages.Problem:
    """Truncate `detail`, and replace the surrogates of undecodable file names, which JSON cannot encode."""
    return messages.Problem(code=str(code), detail=detail[:MAX_DETAIL_LENGTH].encode(errors="replace").decode())


def _round_level(level_dbfs: float | None) -> float | None:
    """Round `level_dbfs`, or return None for digital silence."""
    return None if level_dbfs is None or level_dbfs < DIGITAL_SILENCE_THRESHOLD_DBFS else round(float(level_dbfs), 1)


@cache
def _get_software_version() -> str:
    return version("shout-detector")
