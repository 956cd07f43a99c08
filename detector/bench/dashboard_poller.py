"""Long-polls a dashboard's live updates, and records when each test alert appears in them."""

import logging
import threading
from contextlib import AbstractContextManager
from pathlib import Path

from detector.bench.arrival_times import ArrivalTimes
from detector.dashboard.fleet_client.client import DashboardClient
from detector.errors import InputError
from detector.threads import run_in_background

RETRY_INTERVAL_S = 1.0


class DashboardPoller:
    def __init__(self, url: str, token_file: Path | None, ca_file: Path | None) -> None:
        """Poll once, so that a wrong `url` or token is reported before any sound is played."""
        self.url = url
        self.arrival_times = ArrivalTimes()
        self.notification_problem: str | None = None  # from the banner, which an operator's token may read
        self._cursor = ""
        try:
            self.client = DashboardClient(url, token_file, ca_file)
            self._fetch_updates()
        except InputError as error:
            raise InputError(str(error).replace("--url", "--dashboard")) from None

    def poll_in_background(self) -> AbstractContextManager[None]:
        return run_in_background(self._poll_until_stopped)

    def _poll_until_stopped(self, stop_event: threading.Event) -> None:
        has_warned = False
        while not stop_event.is_set():
            try:
                self._fetch_updates()
            except InputError:
                if not has_warned:
                    logging.getLogger(__name__).warning("the dashboard has stopped responding; retrying")
                has_warned = True
                stop_event.wait(RETRY_INTERVAL_S)

    def _fetch_updates(self) -> None:
        """Block until the dashboard has updates after the cursor, and record the test alerts among them."""
        response = self.client.get("live", after=self._cursor)
        try:
            self._cursor = response["position"]
            for test_alert in (update["test"] for update in response["updates"] if "test" in update):
                self.arrival_times.record_arrival(test_alert["id"], test_alert["severity"])
            for problems in (update["problems"] for update in response["updates"] if "problems" in update):
                self.notification_problem = problems["notifications"]
        except LookupError, TypeError:
            raise InputError("the response is not from a dashboard of this release; check --url, or upgrade") from None
