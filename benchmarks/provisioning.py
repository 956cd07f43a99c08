"""Times `provision` on fleets of three-carriage trains: the first run, an unchanged one, and one revocation."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

from detector.table_formatter import format_table
from tests.support.machine import CLI_PATH

TRAIN_COUNTS = (40, 167, 667)
RUNS = {"first": (), "unchanged": (), "revocation": ("--revoke", "T1/2")}


def format_fleet(train_count):
    trains = (f"  - {{name: T{index}, broker_host: 10.0.0.1, carriages: [1, 2, 3]}}\n" for index in range(train_count))
    return "".join(["shore: {host: shore.example.org}\ndefaults: {remote_control: true}\ntrains:\n", *trains])


def measure_run(directory, flags):
    """Return the wall time and the CPU time of one command in `directory`, in seconds."""
    start_s, start_times = time.monotonic(), os.times()
    command = [CLI_PATH, "provision", "fleet.yaml", "--output", "output", *flags]
    subprocess.run(command, cwd=directory, check=True, stdout=subprocess.DEVNULL)
    times = os.times()
    cpu_s = times.children_user + times.children_system - start_times.children_user - start_times.children_system
    return round(time.monotonic() - start_s, 1), round(cpu_s, 1)


def main():
    rows = []
    for train_count in TRAIN_COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "fleet.yaml").write_text(format_fleet(train_count))
            rows += [(3 * train_count, name, *measure_run(directory, flags)) for name, flags in RUNS.items()]
    print(format_table(("carriages", "run", "wall_s", "cpu_s"), rows))


if __name__ == "__main__":
    main()
