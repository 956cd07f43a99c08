"""The files that settings name by a relative path, which are copied into a machine's directory."""

from pathlib import Path
from typing import Any

from detector.errors import InputError
from detector.settings import parser
from detector.settings.parser import DocumentError, KeyPath

MAX_ATTACHMENT_SIZE_MIB = 256
MODELS_SUBDIRECTORY = "models"
MACHINE_PATH_PREFIXES = ("/", "~", "$")  # such a path is resolved on the machine


class AttachmentReader:
    """Reads each file below `base_directory` once, however many machines get it."""

    def __init__(self, base_directory: Path) -> None:
        self._base_directory = base_directory
        self._contents: dict[Path, bytes] = {}

    def attach_file(self, files: dict[str, bytes], source: Path, key_path: KeyPath, subdirectory: str = "") -> str:
        """Add `source`, which the setting `key_path` names, to `files`. Return its relative path among them."""
        key = parser.format_key(key_path)
        try:
            content = self._read_file(self._base_directory / source, is_model=key in ("model", "models"))
        except InputError as error:
            raise DocumentError(f"{key}: {error}", key_path) from None
        destination = str(Path(subdirectory, source.name))
        if files.setdefault(destination, content) != content or destination == MODELS_SUBDIRECTORY:
            raise DocumentError(f"{key}: the machine has another file named {source.name!r}; rename this one", key_path)
        return destination

    def attach_named_files(self, files: dict[str, bytes], value: Any, key_path: KeyPath = ()) -> Any:
        """Add the files that the settings `value` names to `files`. Return `value` with their new paths."""
        if isinstance(value, dict):
            return {key: self.attach_named_files(files, item, (*key_path, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self.attach_named_files(files, item, (*key_path, index)) for index, item in enumerate(value)]
        is_file_key = str(key_path[-1]).endswith(("_file", "model"))
        if is_file_key and value not in parser.NULL_SPELLINGS and not value.startswith(MACHINE_PATH_PREFIXES):
            return self.attach_file(files, Path(value), key_path)
        return value

    def _read_file(self, path: Path, *, is_model: bool) -> bytes:
        if path not in self._contents:
            if not path.is_file():
                # The message omits the path, which could be a secret that was written in its place.
                raise InputError("this is not a file; give a path from the fleet file, or from / on the machine")
            if path.stat().st_size > MAX_ATTACHMENT_SIZE_MIB << 20:
                raise InputError(f"{path}: larger than {MAX_ATTACHMENT_SIZE_MIB} MiB; check that it is the right file")
            if is_model:
                from detector.model import Model  # imported on demand: onnxruntime is slow to load

                Model(path)
            self._contents[path] = path.read_bytes()
        return self._contents[path]
