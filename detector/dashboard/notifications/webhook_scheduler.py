"""Chooses a webhook's next request: every notification is sent, in order for each subject."""

import heapq
import math
from collections import deque
from collections.abc import Sequence

from detector.dashboard.notifications.notification import Delivery, Subject, get_backoff_s

MAX_CONCURRENT_RETRIES = 2  # the other workers stay free for first attempts
MIN_RETRY_INTERVAL_S = 0.15  # over all subjects, while the latest attempt has failed


class WebhookScheduler:
    """Each subject has its own back-off, so a notification that always fails delays only its own successors."""

    worker_count = 4

    def __init__(self) -> None:
        self._by_subject: dict[Subject, deque[Delivery]] = {}
        # The oldest delivery of each subject is in flight, or in one of these two heaps.
        self._ready: list[tuple[int, bool, int, Delivery]] = []
        self._delayed: list[tuple[float, int, Delivery]] = []
        self._retries_in_flight: set[Delivery] = set()
        self._is_failing = False
        self._retried_at = -math.inf

    def add_delivery(self, delivery: Delivery, now: float) -> None:
        deliveries = self._by_subject.setdefault(delivery.notification.subject, deque())
        deliveries.append(delivery)
        if len(deliveries) == 1:
            self._mark_ready(delivery)

    def start_batch(self, now: float) -> list[Delivery]:
        while self._delayed and self._delayed[0][0] <= now:
            self._mark_ready(heapq.heappop(self._delayed)[-1])
        if not self._ready:
            return []
        if (delivery := self._ready[0][-1]).failure_count:
            is_throttled = self._is_failing and now - self._retried_at < MIN_RETRY_INTERVAL_S
            if is_throttled or len(self._retries_in_flight) >= MAX_CONCURRENT_RETRIES:
                return []
            self._retried_at = now
            self._retries_in_flight.add(delivery)
        heapq.heappop(self._ready)
        return [delivery]

    def finish_batch(self, batch: Sequence[Delivery], now: float, *, has_failed: bool) -> None:
        (delivery,) = batch
        self._retries_in_flight.discard(delivery)
        self._is_failing = has_failed
        if has_failed:
            heapq.heappush(self._delayed, (now + get_backoff_s(delivery.failure_count), delivery.number, delivery))
        else:
            self._remove_delivery(delivery)

    def drop_deliveries(self, deliveries: Sequence[Delivery]) -> None:
        """Remove `deliveries`, none of which is in flight."""
        for delivery in deliveries:
            self._remove_delivery(delivery)
        dropped = set(deliveries)
        self._ready = sorted(item for item in self._ready if item[-1] not in dropped)
        self._delayed = sorted(item for item in self._delayed if item[-1] not in dropped)

    def _remove_delivery(self, delivery: Delivery) -> None:
        deliveries = self._by_subject[delivery.notification.subject]
        is_oldest = deliveries[0] is delivery
        deliveries.remove(delivery)
        if not deliveries:
            del self._by_subject[delivery.notification.subject]
        elif is_oldest:
            self._mark_ready(deliveries[0])

    def _mark_ready(self, delivery: Delivery) -> None:
        heapq.heappush(self._ready, (delivery.failure_count, delivery.notification.is_late, delivery.number, delivery))
