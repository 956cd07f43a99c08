"""Lists the models installed on a box, and validates one before it is activated."""

import contextlib
import hashlib
from functools import lru_cache
from pathlib import Path

import numpy as np

from detector.core.pipeline import Pipeline
from detector.daemon.self_test.model_check import ModelCheckResult
from detector.errors import InputError
from detector.model import MAX_MODEL_SIZE_BYTES, Model, get_shipped_path
from detector.protocol.desired_state import MODEL_NAME_PATTERN, SHIPPED_MODEL_NAME
from detector.protocol.messages import ModelIdentity
from detector.settings.loader import Settings

MAX_LISTED_MODELS = 32
MAX_MODEL_BYTES = 32 * 1024 * 1024  # loading needs several times this much memory, on top of the active model
MAX_CPU_LOAD = 0.8  # fraction of one core


def list_installed_models(models_directory: Path) -> tuple[str, ...]:
    with contextlib.suppress(OSError):
        names = sorted(path.name for path in models_directory.iterdir() if _is_installed(path))
        return tuple(names[:MAX_LISTED_MODELS])
    return ()


def compute_model_hashes(settings: Settings) -> dict[str, str]:
    """Return the SHA-256 hash of each model that a desired state can select, by name."""
    hashes = {}
    for name in (*_get_local_paths(settings), *list_installed_models(settings.models_directory)):
        with contextlib.suppress(InputError):
            hashes[name] = compute_identity(find_model(name, settings)).sha256
    return hashes


def find_model(name: str | None, settings: Settings) -> Path:
    """Return the installed model `name`, or else the box's own or the shipped one of that name. None is the former."""
    if name is None:
        return settings.model or get_shipped_path(SHIPPED_MODEL_NAME)
    path = settings.models_directory / name
    with contextlib.suppress(OSError):
        if _is_installed(path):
            if path.stat().st_size > MAX_MODEL_BYTES:
                raise InputError(f"model: {name} is over {MAX_MODEL_BYTES >> 20} MiB; set it in the box's own file")
            return path
    if local_path := _get_local_paths(settings).get(name):
        return local_path
    raise InputError(f"model: {name} is not installed; copy it to {settings.models_directory}")


def compute_identity(path: Path) -> ModelIdentity:
    try:
        stat = path.stat()
        if not path.is_file() or stat.st_size > MAX_MODEL_SIZE_BYTES:  # hashing it might never end
            raise OSError(0, f"not a whole ONNX file of at most {MAX_MODEL_SIZE_BYTES >> 20} MiB")
        digest = _compute_sha256(path, (stat.st_ino, stat.st_size, stat.st_ctime_ns))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; give the path of a model's .onnx file") from None
    return ModelIdentity(name=path.name.encode(errors="replace").decode(), sha256=digest)


@lru_cache(2 * MAX_LISTED_MODELS)
def _compute_sha256(path: Path, _file_version: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _get_local_paths(settings: Settings) -> dict[str, Path]:
    paths = (get_shipped_path(SHIPPED_MODEL_NAME), find_model(None, settings))
    return {path.name: path for path in paths if MODEL_NAME_PATTERN.fullmatch(path.name)}


def validate_model(model: Model, result: ModelCheckResult, microphone_count: int) -> None:
    """Raise InputError if the check's `result` is a failure, or `model` cannot serve `microphone_count` microphones."""
    if result.failure_reason:
        raise InputError(
            f"model: {model.path.name} fails the built-in check, since {result.failure_reason}; choose another"
        )
    if result.cpu_load * microphone_count > MAX_CPU_LOAD:
        raise InputError(f"model: {model.path.name} is too slow for this box; choose a smaller one")
    description = model.description  # the check uses one microphone, but live detection batches all of them
    frame_count = description.steps_per_tick * description.frames_per_step
    mfcc = np.zeros((microphone_count, frame_count, description.features.coefficients), np.float32)
    try:
        model.create_stream(microphone_count).compute_scores(mfcc, range(microphone_count))
    except Exception:  # onnxruntime's errors have no common base class
        cause = f"{model.path.name} fails on a batch of {microphone_count} microphones"
        raise InputError(f"model: {cause}; export it with a dynamic batch size") from None


def validate_compatibility(model: Model, active_model: Model) -> None:
    """Raise InputError unless `model` can process the audio that is already buffered for `active_model`."""
    try:
        Pipeline(active_model.create_stream(), active_model.description.rule).validate_network(model.create_stream())
    except ValueError as error:
        raise InputError(f"model: {model.path.name}: {error}") from None


def _is_installed(path: Path) -> bool:
    """A symbolic link to a file outside the directory does not count."""
    return (
        bool(MODEL_NAME_PATTERN.fullmatch(path.name))
        and path.is_file()
        and path.resolve().parent == path.parent.resolve()
    )
