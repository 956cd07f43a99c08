"""Processes recordings in a process pool, and returns the results in input order."""

import os
import signal
import stat
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from os import PathLike
from pathlib import Path
from typing import Any

from detector.api.progress import open_progress_bar
from detector.core.shout_tracker import ShoutRule
from detector.errors import InputError
from detector.model import Model
from detector.threads import get_usable_core_count

type Task[File, T] = Callable[[File, Model, ShoutRule], T]

MIN_PARALLEL_SIZE_BYTES = 2 << 20  # less is processed before the workers have started
MAX_PENDING_TASKS_PER_WORKER = 8

_load_cached_model = cache(Model)


def create_process_pool(worker_count: int) -> ProcessPoolExecutor:
    """Return a pool of `worker_count` processes that exit on SIGINT without a traceback."""
    return ProcessPoolExecutor(worker_count, get_context("spawn"), signal.signal, (signal.SIGINT, signal.SIG_DFL))


def map_in_processes[File: PathLike[str], T](
    task: Task[File, T], files: Sequence[File], model: Model, rule: ShoutRule
) -> Iterator[Callable[[], T]]:
    """Yield for each of `files` a function that returns the result of `task`, or raises its exception."""
    with open_progress_bar("recordings", lambda: len(files), is_enabled=len(files) > 1) as advance_bar:
        for get_result in _map_files(task, files, model, rule):
            yield get_result
            advance_bar(1)


def _map_files[File: PathLike[str], T](
    task: Task[File, T], files: Sequence[File], model: Model, rule: ShoutRule
) -> Iterator[Callable[[], T]]:
    worker_count = min(get_usable_core_count(), len(files))
    if worker_count < 2 or not _should_use_pool(files):
        yield from (partial(task, file, model, rule) for file in files)
        return
    pool = create_process_pool(worker_count)
    futures: deque[Future[Any]] = deque()
    try:
        for index in range(len(files)):
            for file in files[index + len(futures) : index + worker_count * MAX_PENDING_TASKS_PER_WORKER]:
                futures.append(pool.submit(_run_task, task, file, model.path, rule))
            if isinstance(error := futures[0].exception(), BrokenExecutor):
                raise error
            yield futures.popleft().result
    except BrokenExecutor:
        raise ChildProcessError("a worker process ended abruptly") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _should_use_pool(files: Sequence[PathLike[str]]) -> bool:
    stat_results = [os.stat(file) for file in files if os.path.exists(file)]
    has_pipe = any(stat.S_ISFIFO(result.st_mode) for result in stat_results)  # workers do not inherit descriptors
    return not has_pipe and sum(result.st_size for result in stat_results) >= MIN_PARALLEL_SIZE_BYTES


def _run_task[File: PathLike[str]](task: Task[File, Any], file: File, model_path: Path, rule: ShoutRule) -> object:
    result = task(file, _load_cached_model(model_path), rule)
    return BufferedIterator(result) if isinstance(result, Iterator) else result


class BufferedIterator[T]:
    """The items of an iterator and the InputError that ended it, in a picklable form."""

    def __init__(self, items: Iterable[T]) -> None:
        self.items: list[T] = []
        self.error: InputError | None = None
        try:
            self.items.extend(items)
        except InputError as error:
            self.error = error

    def __iter__(self) -> Iterator[T]:
        yield from self.items
        if self.error:
            raise self.error
