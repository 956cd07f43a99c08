"""Checks for leaks by streaming a day of audio through the real daemon and Mosquitto at maximum speed.

Exits with 1 if memory, threads or file descriptors are higher in the last quarter than in the second.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks import fast_box
from detector.bench.resource_usage import read_memory_mb
from detector.table_formatter import format_table
from tests.support.broker import Mosquitto
from tests.support.daemon import Daemon

BROKER_RESTART_INTERVAL_S = 15
MEMORY_TOLERANCE_MB = 2
SMALL_JOURNAL = {"SHOUT_DETECTOR_MQTT_JOURNAL_MESSAGES": "100"}  # fills in the first quarter, so is not counted


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=float, default=24)
    hours = parser.parse_args().hours
    samples, restarted_at = [], time.monotonic()
    with tempfile.TemporaryDirectory() as directory, Mosquitto(Path(directory)) as broker:
        command = fast_box.build_command(1e6, hours * 3600 + 3600, 30)
        with Daemon(Path(directory), "--broker", broker.url, command=command, environment=SMALL_JOURNAL) as daemon:
            pid = daemon.process.pid
            while not samples or samples[-1][0] < hours:
                time.sleep(1)
                counts = [len(os.listdir(f"/proc/{pid}/{name}")) for name in ("task", "fd")]
                audio_h = daemon.read_metric("audio_heard_seconds_total") / 3600
                samples.append((audio_h, daemon.read_metric("events_total"), round(read_memory_mb(pid), 1), *counts))
                if time.monotonic() > restarted_at + BROKER_RESTART_INTERVAL_S:
                    broker.kill()
                    broker.start()
                    restarted_at = time.monotonic()

    rows = []
    for quarter in range(4):
        window = samples[len(samples) * quarter // 4 : len(samples) * (quarter + 1) // 4]
        audio_h, event_count, *usage = zip(*window, strict=True)
        rows.append((round(audio_h[-1], 1), round(event_count[-1]), *(round(median(column), 1) for column in usage)))
    print(format_table(("up to hour", "events", "memory_mb", "threads", "descriptors"), rows))
    return any(
        late > early + tolerance
        for early, late, tolerance in zip(rows[1][2:], rows[3][2:], (MEMORY_TOLERANCE_MB, 0, 0), strict=True)
    )


if __name__ == "__main__":
    sys.exit(main())
