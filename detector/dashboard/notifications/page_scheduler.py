"""Chooses the notifications of the next page, so that a flood becomes a few summaries."""

import math
from collections.abc import Sequence
from enum import Enum, auto
from operator import attrgetter

from detector.dashboard.clock import MINUTE_S
from detector.dashboard.notifications.notification import MAX_BACKOFF_S, Delivery, Subject, get_backoff_s

BURST_PAGE_COUNT = 5
PAGE_INTERVAL_S = 10.0  # after a burst
MIN_SUMMARY_INTERVAL_S = 3.0  # so that a flood that is still arriving does not use up the burst
MAX_FRESH_AGE_S = 2 * MINUTE_S
# Late alarms are collected until none has arrived for the first time, or until the oldest has waited for the second.
BACKLOG_GAP_S = 3.0
MAX_BACKLOG_DELAY_S = 15.0
# A service may report a failure although the page has arrived, so retries become rare after some ten minutes.
MAX_FAST_ATTEMPTS = 24
SLOW_RETRY_INTERVAL_S = 5 * MINUTE_S


class _Category(Enum):
    """In descending order of urgency. Each has its own token bucket, so that a flood in one delays no other."""

    FRESH_ALARM = auto()
    ESCALATION = auto()
    RETRY = auto()
    LATE_ALARM = auto()
    FOLLOW_UP = auto()
    DECISION = auto()
    FAULT = auto()


_CATEGORY_BY_EVENT = {
    "escalated": _Category.ESCALATION,
    "taken": _Category.DECISION,
    "closed": _Category.DECISION,
    "carriage_fault": _Category.FAULT,
}


class PageScheduler:
    """A batch is one page. It includes the earlier deliveries of its subjects, so that none is overtaken."""

    worker_count = 2  # one for fresh alarms, and one for all other categories

    def __init__(self) -> None:
        self._by_category: dict[_Category, dict[int, Delivery]] = {category: {} for category in _Category}
        self._by_subject: dict[Subject, dict[int, Delivery]] = {}
        self._bucket_full_at = dict.fromkeys(_Category, -math.inf)
        self._summarised_at = dict.fromkeys(_Category, -math.inf)
        self._batches_in_flight: dict[_Category, Sequence[Delivery]] = {}
        self._failed_retry_count = 0
        self._retry_at = -math.inf

    def add_delivery(self, delivery: Delivery, now: float) -> None:
        notification = delivery.notification
        is_late = notification.is_late or now - delivery.queued_at > MAX_FRESH_AGE_S
        on_time_category = _Category.FOLLOW_UP if notification.is_follow_up else _Category.FRESH_ALARM
        category = _CATEGORY_BY_EVENT.get(notification.event, _Category.LATE_ALARM if is_late else on_time_category)
        self._by_category[category][delivery.number] = delivery
        self._by_subject.setdefault(notification.subject, {})[delivery.number] = delivery

    def start_batch(self, now: float) -> list[Delivery]:
        for category in _Category:
            token_count = BURST_PAGE_COUNT - max(self._bucket_full_at[category] - now, 0) / PAGE_INTERVAL_S
            if token_count < 1 or not self._is_due(category, now):
                continue
            if batch := self._add_predecessors(self._select_deliveries(category, token_count)):
                self._bucket_full_at[category] = max(self._bucket_full_at[category], now) + PAGE_INTERVAL_S
                self._batches_in_flight[category] = batch
                if len({delivery.notification.subject for delivery in batch}) > 1:
                    self._summarised_at[category] = now
                return batch
        return []

    def finish_batch(self, batch: Sequence[Delivery], now: float, *, has_failed: bool) -> None:
        category = next(category for category, started in self._batches_in_flight.items() if started is batch)
        del self._batches_in_flight[category]
        if not has_failed:
            self.drop_deliveries(batch)
            self.reset_backoff()
            return
        self._schedule_retry(category, min(delivery.failure_count for delivery in batch), now)
        for delivery in batch:
            self._remove_from_category(delivery)
            self._by_category[_Category.RETRY][delivery.number] = delivery

    def reset_backoff(self) -> None:
        self._failed_retry_count = 0
        self._retry_at = -math.inf

    def drop_deliveries(self, deliveries: Sequence[Delivery]) -> None:
        """Remove `deliveries`, none of which is in flight."""
        for delivery in deliveries:
            subject = delivery.notification.subject
            self._remove_from_category(delivery)
            del self._by_subject[subject][delivery.number]
            if not self._by_subject[subject]:
                del self._by_subject[subject]

    def _schedule_retry(self, failed_category: _Category, min_failure_count: int, now: float) -> None:
        if failed_category is _Category.RETRY:
            self._failed_retry_count += 1
            is_slow = min_failure_count >= MAX_FAST_ATTEMPTS
            self._retry_at = now + (SLOW_RETRY_INTERVAL_S if is_slow else get_backoff_s(self._failed_retry_count + 1))
        elif self._by_category[_Category.RETRY]:
            self._retry_at = min(self._retry_at, now + MAX_BACKOFF_S)
        else:
            self._failed_retry_count = 0
            self._retry_at = now + get_backoff_s(1)

    def _is_due(self, category: _Category, now: float) -> bool:
        deliveries = self._by_category[category].values()
        is_fresh = category is _Category.FRESH_ALARM
        if not deliveries or any((busy is _Category.FRESH_ALARM) == is_fresh for busy in self._batches_in_flight):
            return False
        if now - self._summarised_at[category] < MIN_SUMMARY_INTERVAL_S:
            return False
        if category is _Category.LATE_ALARM:
            oldest, newest = next(iter(deliveries)), next(reversed(deliveries))
            return now >= min(newest.queued_at + BACKLOG_GAP_S, oldest.queued_at + MAX_BACKLOG_DELAY_S)
        return category is not _Category.RETRY or now >= self._retry_at

    def _select_deliveries(self, category: _Category, token_count: float) -> list[Delivery]:
        busy_subjects = {item.notification.subject for batch in self._batches_in_flight.values() for item in batch}
        pending = [
            item for item in self._by_category[category].values() if item.notification.subject not in busy_subjects
        ]
        if category is _Category.RETRY:
            # Every second retry carries one delivery, in case the service rejects the text of another.
            is_single = self._failed_retry_count % 2 == 1
            return sorted(pending, key=attrgetter("failure_count"))[:1] if is_single else pending
        if category in (_Category.LATE_ALARM, _Category.FOLLOW_UP):
            return pending
        is_first_alarm = category is _Category.FRESH_ALARM and token_count == BURST_PAGE_COUNT
        return pending[:1] if is_first_alarm or len(pending) <= token_count else pending

    def _add_predecessors(self, deliveries: list[Delivery]) -> list[Delivery]:
        deliveries = sorted(deliveries, key=attrgetter("number"))
        last_number_by_subject = {delivery.notification.subject: delivery.number for delivery in deliveries}
        batch = (
            delivery
            for subject, last_number in last_number_by_subject.items()
            for delivery in self._by_subject[subject].values()
            if delivery.number <= last_number
        )
        return sorted(batch, key=attrgetter("number"))

    def _remove_from_category(self, delivery: Delivery) -> None:
        for deliveries in self._by_category.values():
            deliveries.pop(delivery.number, None)
