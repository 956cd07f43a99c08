"""Reads the CPU time and the memory of a process and its children from Linux's /proc."""

import os
import re
from pathlib import Path


def list_process_tree(pid: int) -> list[int]:
    """Return `pid`, followed by the IDs of its direct children."""
    return [pid, *(child for task in Path(f"/proc/{pid}/task").iterdir() for child in _read_child_pids(task))]


def _read_child_pids(task_directory: Path) -> list[int]:
    try:
        return [int(pid) for pid in (task_directory / "children").read_text().split()]
    except FileNotFoundError:  # the thread has just exited
        return []


def read_cpu_time_s(pid: int) -> float:
    stats = (Path(f"/proc/{member}/stat").read_text().rpartition(")")[2].split() for member in list_process_tree(pid))
    return sum(int(ticks) for stat in stats for ticks in stat[11:15]) / os.sysconf("SC_CLK_TCK")


def read_memory_mb(pid: int) -> float:
    """Return the resident memory of `pid` plus the private memory of its children, so shared pages count once."""
    total_kb = 0
    for member in list_process_tree(pid):
        pattern = r"^Rss: +(\d+)" if member == pid else r"^Private_(?:Clean|Dirty): +(\d+)"
        total_kb += sum(map(int, re.findall(pattern, Path(f"/proc/{member}/smaps_rollup").read_text(), re.MULTILINE)))
    return total_kb / 1024
