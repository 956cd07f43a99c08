"""The outbox's file format: an append-only log with one checksummed record on each line.

Corruption affects only the lines that it touches, and the file can be read on a read-only disk.
A line is `CHECKSUM COUNT JSON`, where COUNT is the number of alert records up to and including that line.
The tags and field names of the structs below are stored keys.
"""

import uuid
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

from detector.error_boundary import ErrorBoundary
from detector.protocol.codec import Alert, Message

FORMAT_VERSION = 2
MIN_ALERT_LINE_BYTES = 80  # every other record is shorter
KERNEL_BOOT_PATH = Path("/proc/sys/kernel/random/boot_id")


@cache
def read_kernel_boot() -> str:
    """Return the id that the kernel draws at each start of the machine, or an empty string if there is none."""
    try:
        return KERNEL_BOOT_PATH.read_text(encoding="ascii").strip()
    except OSError:
        return ""


class BoxAddress(NamedTuple):
    prefix: str
    train: str
    carriage: str


class Header(msgspec.Struct, frozen=True, tag="header"):
    format: int = FORMAT_VERSION


class Entry(msgspec.Struct, frozen=True, tag="alert"):
    """A stored alert. `payload` stays encoded, which takes a fifth of the memory."""

    key: str
    topic: str
    payload: msgspec.Raw
    event_id: str
    is_alarm: bool
    boot: str = ""
    number: int | None = None  # in the journal of `boot`
    kernel_boot: str = ""  # set if the clock was not synchronised, so that the payload's times do not give its age
    captured_at: float = 0.0  # time.monotonic(), which counts from the start of `kernel_boot`

    @classmethod
    def from_alert(cls, alert: Alert, captured_at: float) -> Self:
        message = alert.message
        payload = msgspec.Raw(message.encode_payload().encode())
        boot, number = message.payload.get("boot", ""), message.payload.get("number")
        entry = cls(uuid.uuid4().hex, message.topic, payload, alert.event_id, alert.is_alarm, boot, number)
        if message.payload.get("clock_synced", True):
            return entry
        return msgspec.structs.replace(entry, kernel_boot=read_kernel_boot(), captured_at=captured_at)

    def correct_letter_case(self, address: BoxAddress) -> Self:
        """Return the entry under `address`, if it was made under a name that differs from that in letter case only."""
        prefix, suffix = self.topic[: len(address.prefix)], self.topic[len(address.prefix) :]
        if prefix == address.prefix or prefix.lower() != address.prefix.lower() or not suffix.startswith("/"):
            return self
        fields = msgspec.json.decode(self.payload, type=dict)
        if "train" in fields:
            fields |= {"train": address.train, "carriage": address.carriage}
        payload = msgspec.Raw(msgspec.json.encode(fields))
        return msgspec.structs.replace(self, topic=address.prefix + suffix, payload=payload)

    def encode_with_flags(self, now: float, *, is_late: bool, is_replay: bool) -> bytes:
        """Return the payload with `late`, `replayed` and `queued_s` set, for sending at the monotonic time `now`."""
        fields = msgspec.json.decode(self.payload, type=dict) | ({"replayed": True} if is_replay else {})
        if is_late and self.kernel_boot and (kernel_boot := read_kernel_boot()):
            # After a reboot, only the time since that reboot is known to have passed.
            queued_at = self.captured_at if self.kernel_boot == kernel_boot else 0.0
            fields["queued_s"] = round(max(now - queued_at, 0.0), 3)
        return Message(self.topic, fields).encode_payload(late=is_late).encode()


class Delivered(msgspec.Struct, frozen=True, tag="delivered"):
    key: str


class Dropped(msgspec.Struct, frozen=True, tag="dropped"):
    key: str


class Span(msgspec.Struct, frozen=True, tag="span"):
    """The journal numbers of one boot. It outlives that boot's entries."""

    boot: str
    first: int
    last: int


type Record = Header | Entry | Delivered | Dropped | Span
_DECODER: msgspec.json.Decoder[Record] = msgspec.json.Decoder(Record)


class UnsupportedFormatError(OSError):
    """A later release wrote the file, so this one must not modify it."""


@dataclass
class OutboxContents:
    pending: dict[str, Entry] = field(default_factory=dict)
    delivered: list[Entry] = field(default_factory=list)
    spans: dict[str, Span] = field(default_factory=dict)
    line_count: int = 0
    alert_count: int = 0  # all that were written to the file, whether pending or not
    valid_bytes: int = 0  # up to the end of the last valid line
    is_corrupt: bool = False
    lost_count: int = 0


def encode_records(records: Iterable[Record], alert_count: int) -> tuple[bytes, int]:
    """Encode `records` for a file that holds `alert_count` alerts, and return the lines and the new count."""
    lines = []
    for record in records:
        alert_count += isinstance(record, Entry)
        body = b"%d %s" % (alert_count, msgspec.json.encode(record))
        lines.append(b"%08x %s\n" % (zlib.crc32(body), body))
    return b"".join(lines), alert_count


def decode_records(lines: Iterable[bytes], errors: ErrorBoundary) -> OutboxContents:
    """Replay the log. A line that fails its checksum or raises an exception is skipped as corrupt."""
    contents = OutboxContents()
    accounted_count = 0
    skipped_bytes = 0  # since the last valid line
    for line in lines:
        skipped_bytes += len(line)
        checksum, _, body = line.removesuffix(b"\n").partition(b" ")
        if not line.endswith(b"\n") or checksum != b"%08x" % zlib.crc32(body):
            continue
        with errors.guard("outbox_record", propagate=(UnsupportedFormatError,)):
            alert_count, _, record = body.partition(b" ")
            accounted_count += _apply_record(contents, _DECODER.decode(record))
            contents.alert_count = int(alert_count)
            contents.line_count += 1
            contents.is_corrupt |= skipped_bytes > len(line)
            contents.valid_bytes += skipped_bytes
            skipped_bytes = 0
    # A power cut may truncate the last line. That matters only if the line was long enough to be an alert.
    is_truncated = skipped_bytes >= MIN_ALERT_LINE_BYTES
    contents.is_corrupt |= is_truncated
    contents.lost_count = max(contents.alert_count - accounted_count, 0) + is_truncated
    return contents


def _apply_record(contents: OutboxContents, record: Record) -> bool:
    """Update `contents`, and return whether `record` is an alert or the removal of an unreadable one."""
    match record:
        case Header(format=version) if version > FORMAT_VERSION:
            raise UnsupportedFormatError(f"it has format {version}, from a later release")
        case Span():
            contents.spans[record.boot] = record
        case Entry():
            contents.pending[record.key] = record
            if record.number:
                span = contents.spans.get(record.boot, Span(record.boot, 1, 0))
                contents.spans[record.boot] = Span(record.boot, span.first, max(span.last, record.number))
            return True
        case Delivered() | Dropped():
            entry = contents.pending.pop(record.key, None)
            if entry and isinstance(record, Delivered):
                contents.delivered.append(entry)
            return entry is None
    return False
