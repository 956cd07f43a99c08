"""The message types match the AsyncAPI document, the manual and the released keys."""

import json
import re

import pytest
from msgspec import inspect

from detector.dashboard.incidents.public_view import PublicIncident
from detector.protocol import messages
from detector.protocol.desired_state import DesiredState
from detector.protocol.problems import PROBLEMS_BY_CODE, BoxProblem, DeliveryProblem, MicrophoneProblem
from detector.settings.detection import DetectionSettings
from tests.support.contract import ASYNCAPI_DOCUMENT, validate_payload
from tests.support.machine import PROJECT_ROOT

SCHEMAS = ASYNCAPI_DOCUMENT["components"]["schemas"]
BODY_TYPES = [*messages.MessageBody.__subclasses__(), *messages.BoxMessage.__subclasses__()]
MESSAGE_TYPES = {body.__struct_config__.tag: body for body in BODY_TYPES if body is not messages.BoxMessage}
MESSAGE_TYPES |= {"desired": DesiredState, "onvif": messages.OnvifEvent, "incident": PublicIncident}
RELEASED_KEYS = json.loads((PROJECT_ROOT / "tests" / "released" / "message-keys-1.json").read_text())
JSON_TYPES = {
    inspect.BoolType: "boolean",
    inspect.IntType: "integer",
    inspect.FloatType: "number",
    inspect.StrType: "string",
    inspect.CustomType: "string",
}


def resolve_schema(schema):
    schema = SCHEMAS[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    for base in map(resolve_schema, schema.get("allOf", [])):
        properties = base["properties"] | schema["properties"]
        schema = schema | {"properties": properties, "required": base["required"] + schema.get("required", [])}
    return schema


def find_differences(type_info, schema, path):
    schema = resolve_schema(schema)
    while isinstance(type_info, inspect.UnionType | inspect.Metadata):
        type_info = type_info.type if isinstance(type_info, inspect.Metadata) else type_info.types[0]
    if isinstance(type_info, inspect.StructType | inspect.DataclassType):
        fields = {field.encode_name: field for field in type_info.fields}
        names = fields.keys() | ({"type"} if getattr(type_info, "tag", None) else set())
        yield from (f"{path}.{name} is in only one" for name in names ^ schema["properties"].keys())
        for name in fields.keys() & schema["properties"].keys():
            if fields[name].required and name not in schema.get("required", []):
                yield f"{path}.{name} is required"
            yield from find_differences(fields[name].type, schema["properties"][name], f"{path}.{name}")
    elif isinstance(type_info, inspect.VarTupleType):
        yield from find_differences(type_info.item_type, schema["items"], path)
    elif isinstance(type_info, inspect.LiteralType):
        if set(type_info.values) != set(schema.get("enum") or [schema.get("const")]) - {None}:
            yield f"{path} has other values"
    elif type(type_info) in JSON_TYPES and JSON_TYPES[type(type_info)] not in schema.get("type", "string"):
        yield f"{path} has another type"


def test_every_message_type_is_documented():
    assert MESSAGE_TYPES.keys() == ASYNCAPI_DOCUMENT["channels"].keys() == ASYNCAPI_DOCUMENT["operations"].keys()


@pytest.mark.parametrize("name", MESSAGE_TYPES)
def test_asyncapi_schema_matches_message_type(name):
    assert list(find_differences(inspect.type_info(MESSAGE_TYPES[name]), SCHEMAS[name], name)) == []


def test_schema_comparison_detects_differences():
    changed_schema = json.loads(json.dumps(SCHEMAS["shout"]))
    changed_schema["properties"] |= {"extra": {}, "late": {"type": "string"}, "severity": {"enum": ["notice"]}}
    assert len(list(find_differences(inspect.type_info(messages.ShoutMessage), changed_schema, "shout"))) == 3


def test_asyncapi_lists_every_detection_setting():
    assert SCHEMAS["detection"]["properties"].keys() == vars(DetectionSettings()).keys()


def test_asyncapi_lists_every_problem_group():
    groups = SCHEMAS["status"]["properties"]["problems"]["items"]["properties"]["group"]["enum"]
    assert {code.group for code in PROBLEMS_BY_CODE.values()} == set(groups)


def test_problem_codes_are_unique():
    assert len(PROBLEMS_BY_CODE) == len(BoxProblem) + len(DeliveryProblem) + len(MicrophoneProblem)


@pytest.mark.parametrize("page", ["mqtt.md", "fleet.md"])
def test_manual_examples_match_schema(page):
    examples = re.findall(r"```json\n(.*?)```", (PROJECT_ROOT / "docs" / page).read_text(), re.DOTALL)
    assert examples
    for example in map(json.loads, examples):
        validate_payload(f"metro/T01/3/{example.get('type', 'incident')}", example)


def list_key_paths(type_info, prefix=""):
    """Yield the dotted path of every JSON key within `type_info`."""
    for field in getattr(type_info, "fields", ()):
        yield prefix + field.encode_name
        yield from list_key_paths(field.type, f"{prefix}{field.encode_name}.")
    nested_types = [getattr(type_info, name, None) for name in ("type", "item_type", "value_type")]
    for nested_type in filter(None, [*getattr(type_info, "types", ()), *nested_types]):
        yield from list_key_paths(nested_type, prefix)


@pytest.mark.parametrize("name", RELEASED_KEYS)
def test_message_type_keeps_released_keys(name):
    assert set(RELEASED_KEYS[name]) <= set(list_key_paths(inspect.type_info(MESSAGE_TYPES[name])))
