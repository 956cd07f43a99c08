"""Times the dashboard's HTTP API and its history queries, for benchmarks/fleet.py."""

import time
from functools import partial
from itertools import repeat

from detector.bench.resource_usage import read_cpu_time_s
from detector.dashboard.clock import DAY_S, HOUR_S
from detector.protocol.field_types import format_timestamp
from tests.support.machine import http_get

MIN_DURATION_S = 0.5  # of each measurement, because the kernel counts CPU time in ticks


def measure_requests(dashboard, requests, min_duration_s=MIN_DURATION_S):
    """Call `requests` until `min_duration_s` has passed, and return the mean wall time and the server's CPU time."""
    started_at, before_s = time.monotonic(), read_cpu_time_s(dashboard.process.pid)
    count = 0
    for send_request in requests:
        send_request()
        count += 1
        if time.monotonic() - started_at > min_duration_s:
            break
    wall_s, cpu_s = time.monotonic() - started_at, read_cpu_time_s(dashboard.process.pid) - before_s
    return f"{1000 * wall_s / count:.1f} ms, {1000 * cpu_s / count:.1f} ms of CPU"


def fetch_path(dashboard, path):
    status, body = http_get(dashboard.port, f"/{path}", dashboard.headers)
    assert status == 200, f"{path}: {body}"


def measure_paths(dashboard, paths):
    """Time a GET of each of `paths`, which maps names to paths."""
    return {
        name: measure_requests(dashboard, repeat(partial(fetch_path, dashboard, path))) for name, path in paths.items()
    }


def measure_api(dashboard):
    """Time the operations of `/api/v1`. It takes and closes the latest new incidents."""
    now_s = time.time()
    middle_id = dashboard.get("/api/v1/incidents?limit=1")["incidents"][0]["id"] // 2
    since, until = (format_timestamp(now_s - days * DAY_S) for days in (41, 40))
    paths = {
        "list": "incidents",
        "list_from_cursor": f"incidents?cursor={middle_id}",
        "list_by_stage": "incidents?stage=new",
        "list_by_train": "incidents?train=T007",
        "list_by_carriage_not_found": "incidents?carriage=none",
        "list_by_period": f"incidents?since={since}&until={until}",
        "get": f"incidents/{middle_id}",
        "carriages": "carriages",
        "openapi": "openapi.json",
    }
    result = measure_paths(dashboard, {name: f"api/v1/{path}" for name, path in paths.items()})
    incident_ids = [incident["id"] for incident in dashboard.get("/api/v1/incidents?stage=new")["incidents"]]
    for action, body in (("take", {}), ("close", {"verdict": "real"})):
        urls = (f"api/v1/incidents/{incident_id}/{action}" for incident_id in incident_ids)
        requests = (partial(dashboard.post, url, **body) for url in urls)
        result[action] = measure_requests(dashboard, requests, min_duration_s=float("inf"))
    return result


def measure_history(dashboard):
    """Time the queries of the dashboard's own page."""
    now_s = time.time()
    paths = {
        "live_snapshot": "api/live",
        "incidents": "api/incidents",
        "incident": "api/incidents/1",
        "incidents_by_text": "api/incidents?text=republique",
        "incidents_by_text_not_found": "api/incidents?text=nowhere",
        "events": "api/events",
        "events_by_text": "api/events?text=republique",
        "events_by_text_not_found": "api/events?text=nowhere",
        "events_by_accented_text_not_found": "api/events?text=d%C3%A9p%C3%B4t",
        "events_by_train": "api/events?train=t007",
        "events_by_carriage_not_found": "api/events?carriage=none",
        "events_by_verdict": "api/events?verdict=false",
        "events_by_kind": "api/events?kind=test",
        "export_of_a_day": f"api/events.csv?from_s={now_s - DAY_S}",
        "export_by_text_not_found": "api/events.csv?text=nowhere",
        "ranking_of_90_days": "api/noisiest?days=90",
        "shift": f"api/shift?from_s={now_s - 8 * HOUR_S}&to_s={now_s}",
        "timeline_of_90_days": f"api/timeline?train=T001&carriage=1&from_s={now_s - 90 * DAY_S}&to_s={now_s}",
        "inventory": "api/fleet/inventory",
        "inventory_export": "api/fleet/inventory.csv",
        "suggestion": "api/fleet/suggestion?target=T001/1",
        "metrics": "metrics",
    }
    return measure_paths(dashboard, paths)
