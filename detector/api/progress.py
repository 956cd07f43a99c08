"""Shows a progress bar on a terminal."""

import multiprocessing
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

DELAY_S = 0.3


@contextmanager
def open_progress_bar(
    description: str, get_total: Callable[[], float], *, is_enabled: bool, **options: Any
) -> Iterator[Callable[[float], object]]:
    """Yield a function that advances the bar. `options` are tqdm's, and `get_total` is called only if it is shown."""
    is_worker = multiprocessing.parent_process() is not None  # workers' bars would overwrite each other
    if not is_enabled or is_worker or not sys.stderr.isatty():
        yield lambda _: None  # even a disabled tqdm starts a process, and takes 0.1 s of CPU
        return
    from tqdm import tqdm

    with tqdm(desc=description, total=get_total(), leave=False, delay=DELAY_S, **options) as bar:
        yield bar.update


def print_line(text: str) -> None:
    """Print `text` on standard output, above any bar that is shown."""
    if sys.stderr.isatty():
        from tqdm import tqdm

        tqdm.write(text)
    else:
        print(text)
