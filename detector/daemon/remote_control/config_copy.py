"""Resolves a box's effective configuration outside its daemon."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from detector.daemon.remote_control import desired_state_store
from detector.daemon.remote_control.config_manager import ConfigManager
from detector.error_boundary import ErrorBoundary
from detector.settings.loader import Settings


@contextmanager
def open_config_copy(settings: Settings, errors: ErrorBoundary) -> Iterator[ConfigManager]:
    """Yield a manager of `settings` and of a temporary copy of the stored desired state, which it may rewrite.

    An unreadable or corrupt stored state is recorded in `errors`.
    """
    with tempfile.TemporaryDirectory() as directory:
        with errors.guard("stored_desired_state"), suppress(FileNotFoundError, NotADirectoryError):
            if settings.remote_control:
                shutil.copy(settings.state_directory / desired_state_store.FILE_NAME, directory)
        yield ConfigManager(replace(settings, state_dir=Path(directory), models_dir=settings.models_directory), errors)
