"""Problems that end without a restart."""

import os

from detector.daemon.delivery import outbox_store, stdout_sink
from detector.protocol.codec import Message
from tests.support.machine import wait_until
from tests.support.outbox import reopen_outbox


def test_output_blocked_clears_once_output_is_read(monkeypatch):
    monkeypatch.setattr(stdout_sink, "MAX_PENDING_MESSAGES", 2)
    reader, writer = os.pipe()
    sink = stdout_sink.StdoutSink(writer)
    for _ in range(4):
        sink.publish_retained(Message("topic", {"text": "x" * 200_000}))  # more than a pipe holds
    assert list(sink.problems) == ["output_blocked"]
    with open(reader, "rb") as output:
        for _ in range(4 - sink.lost_count):
            output.readline()
        wait_until(lambda: not sink.problems)
    sink.close(10)
    os.close(writer)


def test_outbox_corrupt_expires(tmp_path, monkeypatch):
    (tmp_path / "outbox.log").write_bytes(b"x" * 200)
    outbox = reopen_outbox(tmp_path)
    assert list(outbox.problems) == ["outbox_corrupt"]
    monkeypatch.setattr(outbox_store, "CORRUPTION_REPORT_DURATION_S", 0)
    assert outbox.problems == {}
