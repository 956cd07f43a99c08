"""Handles a subscriber's request to resend shout messages."""

import time
from collections.abc import Callable

from detector.daemon.delivery.outbox import Outbox
from detector.daemon.rate_limit import RateLimiter
from detector.protocol.codec import InvalidMessageError, Message, decode_payload, get_topic
from detector.protocol.message_factory import MessageFactory
from detector.protocol.messages import MAX_REPLAY_INTERVALS, REPLAY_BURST, REPLAY_INTERVAL_S, ReplayRequest
from detector.protocol.mqtt.connection import ReceivedMessage


class ReplayHandler:
    def __init__(
        self,
        outbox: Outbox,
        factory: MessageFactory,
        respond: Callable[[Message], None],
        has_duplicate: Callable[[], bool],
    ) -> None:
        self._outbox = outbox
        self._factory = factory
        self._respond = respond
        self._has_duplicate = has_duplicate
        self._rate_limiter = RateLimiter(REPLAY_INTERVAL_S, REPLAY_BURST)
        self.topic = get_topic(factory.prefix, ReplayRequest)

    def handle_request(self, message: ReceivedMessage) -> None:
        if message.retain:  # it may be days old
            return
        try:
            request = decode_payload(bytes(message.payload), ReplayRequest)
        except InvalidMessageError:
            return
        if self._has_duplicate() and not self._outbox.has_boot(request.boot):
            return  # the boot may belong to the other box with this name
        # Before the outbox is loaded, stored messages would be reported as unrecoverable.
        if self._outbox.has_attempted_load and self._rate_limiter.try_acquire():
            resent_count, unrecoverable = self._outbox.queue_replay(request.boot, request.ranges)
            intervals = unrecoverable[:MAX_REPLAY_INTERVALS]
            earlier = self._outbox.list_earlier_spans(request.boot) if request.list_earlier else None
            result = self._factory.create_replay_result(time.time(), request.boot, resent_count, intervals, earlier)
            self._respond(result)
