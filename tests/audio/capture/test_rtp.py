from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detector.audio.capture.rtp import OrderedPacket, ReorderBuffer, forward_pcm, parse_packet
from tests.support.streams import build_rtp_packet


def make_packet(sequence_number, ssrc=1, payload=b"ab"):
    return parse_packet(build_rtp_packet(sequence_number, payload, ssrc=ssrc))


def reorder_packets(timed_packets):
    """Return (sequence number, missing count) for each packet that the buffer releases."""
    buffer = ReorderBuffer()
    released = [ordered for now, packet in timed_packets for ordered in buffer.push(packet, "host", now)]
    return [(ordered.packet.sequence_number, ordered.missing_count) for ordered in released]


@given(st.binary(max_size=40))
def test_parsed_payload_is_a_substring_of_the_datagram(remainder):
    for flags in (0x80, 0xB1, 0x8F, 0x00):
        packet = parse_packet(bytes([flags]) + remainder)
        assert packet is None or (packet.payload and packet.payload in remainder[11:])


def test_payload_excludes_optional_packet_fields():
    csrc_list, extension, padding = b"csrc", b"\0\0\0\1more", b"\0\0\3"
    datagram = b"\xb1" + build_rtp_packet(1, b"")[1:] + csrc_list + extension + b"audio" + padding
    assert parse_packet(datagram).payload == b"audio"


@given(st.permutations(range(1, 9)), st.sampled_from([0, 65_530]))
def test_shuffled_duplicates_are_released_once_in_order(order, start_number):
    packets = [(0.0, make_packet(start_number + offset)) for offset in [0, *order, *order]]
    expected = [((start_number + offset) % 2**16, 0 if offset else None) for offset in range(9)]
    assert reorder_packets(packets) == expected


def test_missing_packet_is_skipped_after_reorder_timeout():
    packets = [(number / 50, make_packet(number)) for number in (0, 3, 4, 6, 1, 7, 9)]
    assert reorder_packets(packets) == [(0, None), (3, 2), (4, 0), (6, 1), (7, 0)]


@pytest.mark.parametrize("ssrc", [1, 2])
def test_restarted_sender_starts_a_new_stream(ssrc):
    restarted = [(now, make_packet(number, ssrc)) for number, now in enumerate((0.5, 2.0, 2.1))]
    assert reorder_packets([(0.0, make_packet(100)), *restarted]) == [(100, None), (1, None), (2, 0)]


@pytest.fixture
def blocks():
    """The blocks written for a stream that loses 2 packets, and later 24."""
    blocks = []
    sender = SimpleNamespace(
        bytes_per_s=200, frame_bytes=2, write=lambda audio, **fields: blocks.append({"audio": audio, **fields})
    )
    missing_counts = enumerate([None, 0, 0, 2, 24, 0])
    packets = [OrderedPacket(make_packet(0, payload=bytes([0, index])), count, "") for index, count in missing_counts]
    forward_pcm(packets, sender, 10)
    return blocks


def test_short_loss_is_concealed_by_repetition(blocks):
    assert np.frombuffer(b"".join(block["audio"] for block in blocks), ">i2").tolist() == [0, 1, 2, 1, 2, 3, 4, 5]


def test_only_long_loss_is_a_gap(blocks):
    assert {block["lost_s"]: block["follows_gap"] for block in blocks if block["lost_s"]} == {0.02: False, 0.24: True}
