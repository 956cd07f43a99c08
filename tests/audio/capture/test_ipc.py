import os
import select
import threading

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from detector.audio.capture.ipc import MAX_BACKLOG_S, AudioRecord, AudioSender, StreamHeader, pop_records

RATE_HZ = 8000


@given(st.lists(st.tuples(st.binary(max_size=30), st.text(max_size=5), st.booleans())), st.integers(1, 50))
def test_records_round_trip_with_any_chunk_size(contents, chunk_bytes):
    records = [AudioRecord(audio, sender, 1.0, 2.0, 3.0, follows_gap) for audio, sender, follows_gap in contents]
    data = b"".join(record.to_bytes() for record in records)
    buffer, decoded = bytearray(), []
    for offset in range(0, len(data), chunk_bytes):
        buffer += data[offset : offset + chunk_bytes]
        decoded += pop_records(buffer)
    assert decoded == records
    assert buffer == b""


@settings(max_examples=5)
@given(st.lists(st.integers(1, 2 * RATE_HZ), min_size=1, max_size=40))
@example([RATE_HZ] * 30)
def test_full_backlog_reports_oldest_audio_as_dropped(sizes):
    reader, writer = os.pipe()
    sender = AudioSender(StreamHeader("", RATE_HZ, 1, "u8"))
    threading.Thread(target=sender.send_until_idle, args=(writer, 60), daemon=True).start()
    for index, size in enumerate(sizes):
        sender.write(bytes([index]) * size)
    buffer, records = bytearray(), []
    while not records or records[-1].audio[0] < len(sizes) - 1:
        assert select.select([reader], [], [], 30)[0]
        buffer += os.read(reader, 1 << 16)
        records += pop_records(buffer)
    indices = [record.audio[0] for record in records]
    assert indices == sorted(set(indices))
    received_bytes = sum(len(record.audio) for record in records)
    assert received_bytes + sum(record.dropped_s for record in records) * RATE_HZ == pytest.approx(sum(sizes))
    assert min(sum(sizes), (MAX_BACKLOG_S - 2) * RATE_HZ) <= received_bytes <= (MAX_BACKLOG_S + 3) * RATE_HZ
