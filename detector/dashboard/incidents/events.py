"""A box's event, merged from messages that may be late, duplicated or reordered."""

from msgspec import Struct
from msgspec.structs import replace

from detector.dashboard.clock import DAY_S, clamp_unix_s
from detector.protocol.messages import ShoutMessage

LATE_THRESHOLD_S = 30.0  # a bridge or a broker that queues a message does not mark it as late
MAX_AGE_S = 400 * DAY_S
MIN_CORRECTION_S = 0.5


class Event(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A row of the table `events`."""

    number: int = 0
    train: str
    carriage: str
    id: str
    at_s: float
    received_s: float
    seq: int
    state: str
    severity: str
    confidence: float
    duration_s: float
    level_dbfs: float | None = None
    microphone: str = ""
    environment: str = ""
    late: bool = False
    test: bool = False
    quiet: bool = False
    sound: str = ""
    amid: str = ""  # class names, separated by spaces
    danger: float | None = None
    next_stop: str = ""
    position: str = ""
    box_at_s: float | None = None  # set if the box's clock is untrusted; `at_s` then is an estimate
    incident: int | None = None
    boot: str = ""
    first_seq: int = 0  # the lowest seq of its messages; `seq` is the highest
    alarm_after_s: float | None = None  # from the onset until it became an alarm
    interrupted: bool = False  # it ended because the audio did, so the shouting may have continued
    has_clock_offset: bool = False  # heartbeats have shown how far off the clock of `box_at_s` was

    @property
    def end_s(self) -> float:
        return self.at_s + self.duration_s

    @property
    def is_alarm(self) -> bool:
        return self.severity == "alarm" and not self.test and not self.quiet

    @property
    def is_undated(self) -> bool:
        """Whether `at_s` is only the latest possible onset."""
        return self.box_at_s is not None and not self.has_clock_offset

    @property
    def key(self) -> tuple[str, str, str]:
        return self.train, self.carriage, self.id


def build_event(message: ShoutMessage, now_s: float, clock_offset_s: float | None) -> Event:
    """Convert `message` to an event. `clock_offset_s` is the dashboard's time minus the box's, if they differ."""
    age_s = message.duration_s if message.onset is None else message.time - message.onset
    age_s = min(max(age_s, 0), MAX_AGE_S)
    delay_s = now_s - message.time
    is_trusted = message.clock_synced and -LATE_THRESHOLD_S < delay_s < MAX_AGE_S
    has_clock_offset = False
    if clock_offset_s is not None and delay_s - clock_offset_s < MAX_AGE_S:
        delay_s = max(delay_s - clock_offset_s, 0)
        has_clock_offset = not is_trusted
    elif not is_trusted:
        delay_s = 0
    delay_s = max(delay_s, min(message.queued_s, MAX_AGE_S))
    position = message.position
    return Event(
        train=message.train,
        carriage=message.carriage,
        id=message.id,
        at_s=(message.time if is_trusted else now_s - delay_s) - age_s,
        received_s=now_s,
        seq=message.seq,
        state=message.state,
        severity=message.severity,
        confidence=message.confidence,
        duration_s=min(message.duration_s, MAX_AGE_S),
        level_dbfs=message.level_dbfs,
        microphone=message.microphone,
        environment=message.environment,
        late=message.late or message.replayed or delay_s > LATE_THRESHOLD_S,
        test=message.test,
        quiet=message.quiet,
        sound=message.sound or "",
        amid=" ".join(message.amid),
        danger=message.danger,
        next_stop=message.next_stop or "",
        position=f"{position.latitude:.5f}, {position.longitude:.5f}" if position else "",
        box_at_s=None if is_trusted else clamp_unix_s(message.time - age_s),
        boot=message.boot,
        first_seq=message.seq,
        alarm_after_s=_get_alarm_after_s(message),
        interrupted=message.interrupted,
        has_clock_offset=has_clock_offset,
    )


def _get_alarm_after_s(message: ShoutMessage) -> float | None:
    if message.severity != "alarm":
        return None
    if message.alarm_time is None or message.onset is None:
        return message.duration_s
    return round(message.alarm_time - message.onset, 3)


def merge_events(stored: Event, update: Event) -> Event:
    """Merge `update` into `stored`. The result is independent of message order and of duplicates."""
    latest = update if update.seq > stored.seq else stored
    earliest = update if update.first_seq < stored.first_seq else stored
    best_timed = min(stored, update, key=_get_onset_rank)
    severity = "alarm" if "alarm" in (stored.severity, update.severity) else "notice"
    alarm_delays_s = [event.alarm_after_s for event in (stored, update) if event.alarm_after_s is not None]
    return replace(
        latest,
        number=stored.number,
        incident=stored.incident,
        at_s=best_timed.at_s,
        box_at_s=best_timed.box_at_s,
        has_clock_offset=stored.has_clock_offset or update.has_clock_offset,
        first_seq=earliest.first_seq,
        environment=earliest.environment,
        severity=severity,
        alarm_after_s=min(alarm_delays_s, default=None),
        interrupted=stored.interrupted or update.interrupted,
        confidence=max(stored.confidence, update.confidence),
        duration_s=max(stored.duration_s, update.duration_s),
        danger=get_max_score(stored.danger, update.danger),
        late=all(event.late for event in (stored, update) if event.severity == severity),
        test=stored.test and update.test,
        quiet=latest.quiet and not (stored.is_alarm or update.is_alarm),
    )


def _get_onset_rank(event: Event) -> tuple[bool, float]:
    """Prefer a trusted clock's first message. Otherwise prefer the earliest estimate, since a delay only adds to it."""
    return (False, event.first_seq) if event.box_at_s is None else (True, event.at_s)


def correct_onset(event: Event, clock_offset_s: float) -> Event:
    """Return `event` with the onset that `clock_offset_s` gives, if that is earlier than its present estimate."""
    if event.box_at_s is None:
        return event
    at_s = event.box_at_s + clock_offset_s
    error_s = event.at_s - at_s
    if error_s >= MAX_AGE_S:
        return event
    if error_s <= MIN_CORRECTION_S:
        return replace(event, has_clock_offset=True)
    return replace(event, at_s=at_s, has_clock_offset=True, late=event.late or error_s > LATE_THRESHOLD_S)


def get_max_score(*scores: float | None) -> float | None:
    return max((score for score in scores if score is not None), default=None)
