"""A dashboard process that cannot allocate space, across a restart."""

import os
import shutil
import sqlite3
import subprocess
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from detector.dashboard.clock import DAY_S
from detector.dashboard.storage.maintenance import MAX_RESERVE_BYTES, MIB, StorageMaintenance
from tests.support.browser import DashboardProcess, FakeBox
from tests.support.machine import CLI_PATH, require_program, wait_until


@pytest.fixture
def small_disk(tmp_path):
    """A tmpfs of 6 MB in its own mount namespace. Yields its path, and the command prefix that enters the namespace."""
    mount_point = tmp_path / "disk"
    mount_point.mkdir()
    script = 'mount -t tmpfs -o size=6m tmpfs "$0" && echo mounted && exec cat'
    command = [require_program("unshare"), "--map-root-user", "--mount", "sh", "-c", script, mount_point]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this kernel allows no user namespaces")
        prefix = ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials"]
        yield Path(f"/proc/{holder.pid}/root{mount_point}"), prefix


def fill_disk(directory):
    with (directory / "filler").open("ab", buffering=0) as file, suppress(OSError):
        while True:
            file.write(bytes(4096))


def test_reserve_survives_a_slowly_filling_disk(harness, monkeypatch):
    usage = SimpleNamespace(total=4 * MIB, free=3 * MIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    maintenance = StorageMaintenance(harness.database, harness.clock)
    while not harness.database.is_disk_full:
        harness.receive(harness.create_box().create_shout(severity="notice"))
        harness.advance_time(91 * DAY_S)  # each expiry releases the reserve, which is then allocated again
        maintenance.maintain_files()
        usage.free //= 2
    (free_page_count,) = harness.database.connection.execute("PRAGMA freelist_count").fetchone()
    assert free_page_count * 4096 >= MIB // 4
    assert Path(f"{harness.database.path}-wal").stat().st_size >= MIB // 2


def test_reserve_needs_no_large_allocation(harness):
    connection = harness.database.connection
    connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MIB // 8)
    StorageMaintenance(harness.database, harness.clock).maintain_files()
    (free_page_count,) = connection.execute("PRAGMA freelist_count").fetchone()
    assert free_page_count * 4096 >= MAX_RESERVE_BYTES


@pytest.mark.slow
def test_verdict_on_full_disk_survives_restarts(enter_context, small_disk, broker, send):
    directory, prefix = small_disk
    dashboard = enter_context(DashboardProcess(directory, broker.url, command=[*prefix, CLI_PATH]))
    fill_disk(directory)
    send(*(FakeBox(f"T{index}").create_shout(1, "end") for index in range(30)))
    wait_until(lambda: dashboard.get_metric("open_alarms") == 30 and not dashboard.get_metric("storage_writable"))
    dashboard.close_incidents([1], "real", "guard sent")
    dashboard.process.terminate()
    assert dashboard.process.wait(30) == 0
    fill_disk(directory)
    dashboard.start()
    dashboard.close_incidents([2], "false", "a child")
    dashboard.kill()
    os.remove(dashboard.state_directory / "dashboard.sqlite-shm")  # as when another program takes its space
    fill_disk(directory)
    dashboard.start()
    send(FakeBox("T99").create_shout())
    wait_until(lambda: dashboard.get_metric("open_alarms") == 29)
    export = dashboard.get_text("/api/events.csv")
    assert "guard sent" in export
    assert "a child" in export
