"""Determines the source type of each configured input, and opens it."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from pathlib import Path

from detector.audio.capture.process_source import ProcessSource
from detector.audio.capture.rtp import PCM_FORMATS
from detector.audio.capture.stream_config import parse_stream_address
from detector.audio.source import AUDIO_SUFFIXES, Source
from detector.audio.stdin_source import StdinSource
from detector.audio.url_redaction import is_url_like, redact_command_line
from detector.errors import MissingDependencyError, format_missing_extra
from detector.settings.loader import Settings


def _is_stream(name: str) -> bool:
    return is_url_like(name) or name.lower().endswith(".sdp")


def _is_file(name: str) -> bool:
    return os.path.isfile(name) or Path(name).suffix.lower() in AUDIO_SUFFIXES or name.startswith(("/", "./", "../"))


def is_device(name: str) -> bool:
    return not (name == "-" or _is_stream(name) or _is_file(name))


def validate_stream_addresses(settings: Settings) -> None:
    """Raise InputError for a stream or a recording that would stop the daemon at its start, without connecting."""
    for name in settings.inputs:
        if _is_stream(name):
            _, arguments = parse_stream_address(name, settings.microphone)
            if arguments.get("encoding") not in PCM_FORMATS and not find_spec("av"):
                raise MissingDependencyError(f"input {arguments['name']}: {format_missing_extra('network')}")
        elif _is_file(name) and not Path(name).is_fifo():  # opening a pipe would block, and consume its header
            from detector.audio.files import AudioFile

            AudioFile(Path(name)).close()


def open_source(name: str, settings: Settings) -> Source:
    options = settings.microphone
    for address in settings.inputs:
        redact_command_line(address)
    if name == "-":
        return StdinSource(sys.stdin.fileno(), options)
    if _is_stream(name):
        return ProcessSource(*parse_stream_address(name, options))
    if _is_file(name):
        from detector.audio.files import FilePlayer  # imported on demand: libsndfile needs 3 MB

        return FilePlayer(Path(name), options.block_ms / 1000)
    requested_format = {
        "rate_hz": options.rate_hz,
        "channels": options.channels,
        "min_channels": settings.get_required_channel_count(name),
    }
    return ProcessSource(
        "device", {"name": name, "exact_match": False, "block_ms": options.block_ms, **requested_format}
    )


@contextmanager
def open_sources(settings: Settings) -> Iterator[dict[str, Source]]:
    """Yield the open sources by input name. An input that several microphones share is opened once."""
    with ExitStack() as stack:
        yield {name: stack.enter_context(closing(open_source(name, settings))) for name in settings.inputs}
