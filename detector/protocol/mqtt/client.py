"""A paho client whose memory use does not depend on the size of a received packet."""

from paho.mqtt import client as mqtt

MAX_PACKET_BYTES = 128 * 1024  # room for the longest topic and for more than the longest valid payload


class BoundedClient(mqtt.Client):
    """Truncates a packet to about MAX_PACKET_BYTES while it reads it. paho has no public option for this.

    The payload is then rejected as oversized. A disconnect would not help, because a retained or unacknowledged message
    is sent again on each connection. Nor would MQTT 5's Maximum Packet Size: Mosquitto 2.0.11 then stops sending once
    it has discarded as many messages as the Receive Maximum.
    """

    def _sock_recv(self, bufsize: int) -> bytes:
        del self._in_packet["packet"][MAX_PACKET_BYTES:]
        return super()._sock_recv(min(bufsize, MAX_PACKET_BYTES))
