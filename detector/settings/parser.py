"""Parses YAML and JSON documents into typed settings.

msgspec validates each value. This module adds what a handwritten file needs and msgspec lacks: lenient spellings,
the complete key and a remedy in each error, and a suggestion for an unknown key.
"""

import difflib
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, cast, get_args, get_type_hints

import msgspec
import yaml
from msgspec import inspect

from detector.errors import InputError

MAX_FILE_SIZE_BYTES = 64 * 1024
MAX_NESTING_DEPTH = 8
MAX_QUOTED_LENGTH = 80
URL_WITH_SECRET_PATTERN = r":.*[@=]"
NULL_SPELLINGS = ("", "null", "~")
BOOLEAN_SPELLINGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)

_get_type_info = cache(inspect.type_info)
_get_type_hints = cache(get_type_hints)

type KeyPath = tuple[str | int, ...]
"""The keys and list indexes that lead from the root of a document to a value."""


class DocumentError(InputError):
    """An invalid value. Its location is the longest prefix of `key_path` that exists in the document."""

    def __init__(self, message: str, key_path: KeyPath = ()) -> None:
        super().__init__(message)
        self.key_path = key_path


class YamlDocument(NamedTuple):
    content: dict[str, Any]
    line_numbers: dict[KeyPath, int]


class _StringLoader(yaml.BaseLoader):
    """Loads every scalar as a string, so that `carriage: 01` and `train: no` keep their text."""

    def __init__(self, content: bytes, max_depth: int) -> None:
        super().__init__(content)
        self.line_numbers: dict[KeyPath, int] = {}
        self._max_depth = max_depth
        self._key_path: KeyPath = ()
        self._depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        line_number = self.peek_event().start_mark.line + 1  # type: ignore[no-untyped-call]
        if self.check_event(yaml.AliasEvent):
            raise InputError(f"line {line_number}: aliases are not supported; write the value out, or quote it")
        if self._depth >= self._max_depth:
            raise InputError(f"line {line_number}: nested deeper than {self._depth} levels; check the indentation")
        parent_path = self._key_path
        if isinstance(index, yaml.Node):  # the key of this value
            self._key_path += (normalize_key(str(index.value)),)
            self.line_numbers[self._key_path] = index.start_mark.line + 1
        elif index is not None:
            self._key_path += (index,)
            self.line_numbers[self._key_path] = line_number
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        self._key_path = parent_path
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = normalize_key(str(key_node.value))
            if mapping.get(key):  # an empty section may be repeated, as when the output of `calibrate` is appended
                raise InputError(f"line {key_node.start_mark.line + 1}: {quote_value(key)} is given twice; keep one")
            mapping[key] = self.construct_object(value_node, deep=True)
        return mapping


def normalize_key(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def read_yaml(path: Path) -> dict[str, Any]:
    """Read the mapping in `path`, with normalised keys and every scalar as a string."""
    return read_yaml_document(path, MAX_FILE_SIZE_BYTES, MAX_NESTING_DEPTH).content


def read_yaml_document(path: Path, max_size_bytes: int, max_depth: int) -> YamlDocument:
    """Read `path` as `read_yaml` does, within `max_size_bytes` and `max_depth`, and record each value's line."""
    try:
        with path.open("rb") as file:
            content = file.read(max_size_bytes + 1)
        if len(content) > max_size_bytes:
            raise InputError(f"larger than {max_size_bytes // 1024} KiB; check that it is the right file")
        loader = _StringLoader(content, max_depth)
        document = loader.get_single_data() or {}
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except OSError as error:
        name = "the settings file" if re.search(URL_WITH_SECRET_PATTERN, str(path)) else path
        raise InputError(f"{name}: {error.strerror}; check the path and its permissions") from None
    except yaml.MarkedYAMLError as error:
        # str(error) quotes the line, which may contain a password.
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = re.sub(r"'[^']*'", _redact_unless_syntax, error.problem or "not valid")
        raise InputError(f"{path}: line {line_number}: {cause}; write 'key: value', indented by spaces") from None
    except yaml.YAMLError:
        raise InputError(f"{path}: not text in UTF-8; save it as UTF-8") from None
    if not isinstance(document, dict):
        raise InputError(f"{path}: no settings found; write one 'key: value' on each line")
    return YamlDocument(document, loader.line_numbers)


def _redact_unless_syntax(match: re.Match[str]) -> str:
    return match[0] if re.fullmatch(r"'(\\?.|<[a-z ]+>)'", match[0]) else "'...'"


def quote_value(text: str) -> str:
    """Quote `text` for an error message, or redact it if it could be a URL with a password."""
    may_contain_secret = re.search(r"[@=?]|:.", text) and not re.fullmatch(r"[\w.-]*:\d{1,5}", text)
    return "'...'" if may_contain_secret else repr(text[:MAX_QUOTED_LENGTH])


def find_nearest_name(name: str, valid_names: Iterable[str]) -> str:
    return difflib.get_close_matches(name[:MAX_QUOTED_LENGTH], list(valid_names), n=1, cutoff=0)[0]


def list_keys(section_type: Any, prefix: str = "") -> list[str]:
    """List every dotted key that the dataclass or Struct `section_type` accepts."""
    keys = []
    for name, field in _get_fields(section_type).items():
        is_section = isinstance(field.type, inspect.DataclassType | inspect.StructType)
        keys += list_keys(field.type.cls, f"{prefix}{name}.") if is_section else [prefix + name]
    return keys


def parse_document[T](document_type: type[T], document: Mapping[str, Any], source_path: Path | None = None) -> T:
    """Convert `document` to the dataclass or Struct `document_type`.

    A constraint is a `msgspec.Meta` or a predicate in `Annotated`, with the Meta's `description` as its error message,
    or a `__post_init__` method that raises ValueError. Raises DocumentError, prefixed with `source_path`.
    """
    try:
        return cast(T, _parse_value(document_type, document, ()))
    except DocumentError as error:
        raise DocumentError(f"{source_path}: {error}" if source_path else str(error), error.key_path) from None


def format_key(key_path: KeyPath) -> str:
    """Join the keys of `key_path` with dots, without its list indexes."""
    return ".".join(key for key in key_path if isinstance(key, str))


def _get_fields(section_type: Any) -> dict[str, Any]:
    """Map each document key of `section_type` to its `msgspec.inspect.Field`."""
    return {field.encode_name: field for field in cast(inspect.StructType, _get_type_info(section_type)).fields}


def _parse_value(annotation: Any, value: Any, path: KeyPath) -> Any:
    annotation = getattr(annotation, "__value__", annotation)  # of a `type` statement
    arguments = get_args(annotation)
    try:
        match _get_type_info(annotation), value:
            case inspect.AnyType(), _:
                return value
            case inspect.UnionType(includes_none=True), _:
                return None if value is None or value in NULL_SPELLINGS else _parse_value(arguments[0], value, path)
            case inspect.DataclassType() | inspect.StructType(), Mapping() | None | "":
                return _parse_section(annotation, value or {}, path)
            case inspect.DictType(), Mapping():
                return {
                    _parse_value(arguments[0], name, path): _parse_value(arguments[1], item, (*path, name))
                    for name, item in value.items()
                }
            case inspect.DataclassType() | inspect.StructType() | inspect.DictType(), _:
                raise ValueError("this is a section; put its keys on indented lines below it")
            case inspect.TupleType() | inspect.VarTupleType(), _:
                return _parse_tuple(arguments, value, path)
            case _, dict() | list():
                raise ValueError("give a single value, and not a list or a section")
        return _parse_scalar(annotation, str(value))
    except ValueError as error:
        separator = "." if re.match(r"[\w.]+: ", str(error)) else ": "  # `__post_init__` may start with a child's key
        child_keys = re.split(r"[^\w.]", str(error))[0].split(".")
        message = f"{format_key(path)}{separator}{error}" if path else str(error)
        raise DocumentError(message, (*path, *child_keys)) from None


def _parse_section(section_type: Any, section: Mapping[str, Any], path: KeyPath) -> Any:
    prefix = f"{format_key(path)}." if path else ""
    fields = _get_fields(section_type)
    annotations = _get_type_hints(section_type, include_extras=True)
    for name in section:
        if name not in fields:
            valid_keys = list_keys(section_type)
            nested_keys = [key for key in valid_keys if key.endswith(f".{name}")]
            suggestion = prefix + (nested_keys[0] if nested_keys else find_nearest_name(name, [*fields, *valid_keys]))
            message = f"unknown key {quote_value(prefix + name)}; the nearest valid one is {suggestion!r}"
            raise DocumentError(message, (*path, name))
    values = {}
    for name, field in fields.items():
        if name in section:
            values[field.name] = _parse_value(annotations[field.name], section[name], (*path, name))
        elif field.required:
            raise DocumentError(f"{prefix}{name} is missing; add it", path)
    return section_type(**values)


def _parse_tuple(item_types: tuple[Any, ...], value: Any, path: KeyPath) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple):  # a list of one item needs no brackets
        value = [] if value in NULL_SPELLINGS else [value]
    if item_types[-1] is not Ellipsis and len(value) != len(item_types):
        raise ValueError(f"give a list of {len(item_types)} values, not {len(value)}")
    return tuple(_parse_value(item_types[0], item, (*path, index)) for index, item in enumerate(value))


def _parse_scalar(annotation: Any, text: str) -> object:
    if annotation is Path and re.search(URL_WITH_SECRET_PATTERN, text):
        raise ValueError("this looks like a URL; give the path of a file or a directory")
    value = _normalize_scalar(_get_type_info(annotation), text)
    try:
        if not all(predicate(value) for predicate in get_args(annotation)[1:] if callable(predicate)):
            raise ValueError
        return msgspec.convert(value, annotation, dec_hook=lambda custom_type, text: custom_type(text))
    except ValueError as error:
        raise ValueError(_format_scalar_error(annotation, value) or str(error)) from None


def _normalize_scalar(type_info: inspect.Type, text: str) -> object:
    """Parse spellings that msgspec rejects, such as `Yes`, `.5` and `1_000`. Return invalid `text` unchanged."""
    with suppress(ValueError, KeyError):
        match type_info:
            case inspect.BoolType():
                return BOOLEAN_SPELLINGS[text.lower()]
            case inspect.LiteralType(values=choices):
                return {str(choice): choice for choice in choices}[text.lower()]
            case inspect.IntType():
                return int(text)
            case inspect.FloatType():
                return float(text)
    return text


def _format_scalar_error(annotation: Any, value: object) -> str | None:
    quoted_value = quote_value(str(value))
    match _get_type_info(annotation), value:
        case inspect.BoolType(), _:
            return f"{quoted_value} is not valid; use true or false"
        case inspect.LiteralType(), _:
            return f"{quoted_value} is not valid; use {' or '.join(map(str, get_args(annotation)))}"
        case inspect.IntType() | inspect.FloatType() as type_info, str():
            example = "an integer such as 2" if isinstance(type_info, inspect.IntType) else "a number such as 0.5"
            return f"{quoted_value} is not valid; write {example}"
        case inspect.IntType(ge=low, le=high) | inspect.FloatType(ge=low, le=high), _ if None not in (low, high):
            return f"{str(value)[:20]} is out of range; use {low:g} to {high:g}"
        case inspect.Metadata(extra_json_schema={"description": description}), _:
            return f"{quoted_value} {description}"
    return None
