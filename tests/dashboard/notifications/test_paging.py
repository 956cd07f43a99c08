import re

import pytest

from detector.dashboard.incidents.log_entries import Shelved
from tests.support.notifications import PAGE_URL, deliver_due, raise_alarms


def list_titles(pager):
    return [page.title for page in pager.pages]


def test_page_describes_incident(harness, pager):
    harness.receive(harness.create_box("T01", "3").create_shout(sound="scream", next_stop="Harbour"))
    deliver_due(harness)
    ((title, body),) = pager.pages
    assert title == "Alarm: train T01, carriage 3"
    assert re.sub(r"\d\d:\d\d:\d\d \S+ on [\d-]{10}", "TIME", body) == (
        "Train T01, carriage 3: a scream at TIME. Next stop: Harbour. The shouting goes on. Nobody has taken it.\n"
        f"{PAGE_URL}#incident?number=1"
    )


def test_page_marks_undated_alarm(harness, pager):
    raise_alarms(harness, 1, clock_synced=False, late=True)
    deliver_due(harness, 3)
    assert " or earlier (the box's clock was not synchronised). " in pager.pages[0].body


def test_page_names_taker_as_text(harness, pager):
    raise_alarms(harness, 1)
    harness.take_incident(author="Zoë\n@everyone")
    deliver_due(harness)
    assert "It is taken by Zoë @\u200beveryone.\n" in pager.pages[-1].body


def test_summary_names_each_taker(harness, pager):
    raise_alarms(harness, 2, late=True)
    harness.take_incident(1, author="Ana")
    harness.take_incident(2, author="Ben")
    harness.restart(600)
    deliver_due(harness, 3)
    assert set(re.findall(r"taken by (\w+)", "".join(page.body for page in pager.pages))) == {"Ana", "Ben"}


def test_webhook_does_not_name_taker(harness, webhook):
    raise_alarms(harness, 1)
    harness.take_incident(author="Zoë")
    deliver_due(harness)
    assert ("taken", 1) in webhook.events
    assert "Zoë" not in repr(webhook.batches)


def test_delayed_page_gives_current_state(harness, pager):
    box = harness.create_box()
    harness.receive(box.create_shout(), box.create_shout(state="end"))
    harness.close_incident(verdict="false")
    deliver_due(harness)
    assert "The shouting has ended. It is closed as false." in pager.pages[0].body


def test_text_from_box_adds_no_line_or_mention(harness, pager):
    harness.receive(harness.create_box("<b>*T*", "1").create_shout(next_stop="A\nClosed @everyone <!here> <x:y|z>"))
    deliver_due(harness)
    ((title, body),) = pager.pages
    assert title == "Alarm: train ?b??T?, carriage 1"
    assert "Train <b>*T*, " in body
    assert "A Closed @\u200beveryone <\u200b!here> <\u200bx:y|z>." in body


def test_few_alarms_get_separate_pages(harness, pager):
    raise_alarms(harness, 4)
    deliver_due(harness)
    assert list_titles(pager) == [f"Alarm: train T{number}, carriage 2" for number in range(1, 5)]


def test_flood_is_summarised_only_for_people(harness, webhook, pager):
    raise_alarms(harness, 200)
    deliver_due(harness, 61, 61)
    assert list_titles(pager) == [
        "Alarm: train T1, carriage 2",
        "Summary: 199 alarms",
        "Summary: 200 unattended alarms",
    ]
    assert "And 189 more, in these trains: T10, " in pager.pages[1].body
    assert webhook.events == [(event, number) for event in ("opened", "escalated") for number in range(1, 201)]


def test_sustained_flood_pages_every_incident_at_limited_rate(harness, pager):
    for index in range(40):
        raise_alarms(harness, 1, f"T{index}-")
        deliver_due(harness, 0.5, 0.5)
    deliver_due(harness, 10)
    assert len(pager.pages) == 7
    assert sorted(subject for _, subject in pager.events) == list(range(1, 41))


def test_alarm_after_flood_gets_own_page(harness, pager):
    for index in range(6):
        raise_alarms(harness, 6, f"T{index}-")
        deliver_due(harness)
    deliver_due(harness, 6)
    raise_alarms(harness, 1, "fresh")
    deliver_due(harness)
    assert list_titles(pager)[1:] == ["Summary: 5 alarms", "Summary: 30 alarms", "Alarm: train fresh1, carriage 2"]


def test_further_alarms_do_not_delay_new_incident(harness, pager):
    box = harness.create_box()
    for event_number in range(1, 21):
        harness.receive(box.create_shout(event_number, "end"))
        deliver_due(harness)
    raise_alarms(harness, 1, "fresh")
    deliver_due(harness)
    assert list_titles(pager) == [
        "Alarm: train T1, carriage 2",
        *["Alarm again: train T1, carriage 2"] * 5,
        "Alarm: train fresh1, carriage 2",
    ]
    deliver_due(harness, 30, 10)
    assert list_titles(pager)[7:] == ["Alarm again: train T1, carriage 2"]


def test_further_alarm_keeps_title_of_pending_page(harness, pager):
    box = harness.create_box()
    harness.receive(*(box.create_shout(event_number, "end", late=True) for event_number in (1, 2)))
    deliver_due(harness, 3)
    assert pager.events == [("opened", 1)]


def test_late_backlog_becomes_one_summary(harness, pager):
    for index in range(6):
        raise_alarms(harness, 2, f"T{index}-", ago_s=600)
        deliver_due(harness, 1)
    deliver_due(harness, 3)
    assert list_titles(pager) == ["Summary: 12 late alarms"]


def test_backlog_does_not_delay_fresh_alarm(harness, pager):
    raise_alarms(harness, 20, late=True)
    raise_alarms(harness, 1, "fresh")
    deliver_due(harness)
    assert list_titles(pager) == ["Alarm: train fresh1, carriage 2"]


def test_fresh_alarm_of_late_incident_gets_own_page(harness, pager):
    raise_alarms(harness, 20, late=True)
    harness.receive(harness.create_box("T7").create_shout(2))
    deliver_due(harness, 3)
    assert list_titles(pager) == ["Alarm again: train T7, carriage 2", "Summary: 19 late alarms"]


def test_fresh_alarm_overtakes_summary_in_flight(harness, pager):
    def raise_fresh_alarm(notification):
        if notification.subject == 1:
            raise_alarms(harness, 1, "fresh")
            deliver_due(harness)

    raise_alarms(harness, 3, late=True)
    pager.is_rejected = raise_fresh_alarm
    deliver_due(harness, 3)
    assert list_titles(pager) == ["Alarm: train fresh1, carriage 2", "Summary: 3 late alarms"]


@pytest.mark.parametrize("outage_s", [20, 40])
def test_outage_backlog_is_summarised(harness, pager, outage_s):
    pager.is_rejected = lambda _: True
    raise_alarms(harness, 12)
    for incident_id in range(1, 13):
        harness.take_incident(incident_id)
    deliver_due(harness, outage_s)
    pager.is_rejected = lambda _: False
    deliver_due(harness, 60, 5)
    assert len(pager.pages) <= 2
    assert {subject for _, subject in pager.events} == set(range(1, 13))


def test_old_queue_is_summarised_after_restart(harness, pager):
    raise_alarms(harness, 3)
    for incident_id in (1, 2, 3):
        harness.apply_decision(incident_id, Shelved, until_s=harness.clock.get_unix_s() + 900)
    harness.restart(600)
    deliver_due(harness)
    assert list_titles(pager) == ["Summary: 3 alarms"]


def test_rejected_page_does_not_block_its_summary(harness, pager):
    pager.is_rejected = lambda item: item.subject == 2
    raise_alarms(harness, 7)
    deliver_due(harness, 300, 5)
    assert {subject for _, subject in pager.events} == {1, 3, 4, 5, 6, 7}


@pytest.fixture
def failing_pager(harness, pager):
    """Every page for incident 1 has failed for 20 minutes."""
    pager.is_rejected = lambda _: True
    raise_alarms(harness, 1)
    harness.take_incident()
    deliver_due(harness, 1200, 30)
    pager.attempts.clear()
    return pager


def test_retries_become_rare_after_long_failure(harness, failing_pager):
    deliver_due(harness, 1200, 30)
    assert len(failing_pager.attempts) == 4


def test_accepted_test_ends_backoff(harness, failing_pager):
    failing_pager.is_rejected = lambda _: False
    harness.services.notifications.send_test(["guards"], "Ana")
    deliver_due(harness)
    assert failing_pager.events[-1] == ("taken", 1)
    assert harness.get_snapshot().problems.notifications is None


def test_new_alarm_is_retried_soon_after_long_failure(harness, failing_pager):
    raise_alarms(harness, 1, "fresh")
    deliver_due(harness)
    failing_pager.is_rejected = lambda _: False
    deliver_due(harness, 30, 30)
    assert ("opened", 2) in failing_pager.events
