"""Checks payloads against the published AsyncAPI document."""

import re

import yaml
from jsonschema import Draft202012Validator, FormatChecker

from tests.support.machine import PROJECT_ROOT

ASYNCAPI_DOCUMENT = yaml.safe_load((PROJECT_ROOT / "docs" / "asyncapi.yaml").read_text())


def validate_payload(topic, payload):
    """Validate `payload` against the schema of `topic`, and also reject undocumented fields."""
    (name,) = (
        name
        for name, channel in ASYNCAPI_DOCUMENT["channels"].items()
        if re.search(re.sub(r"{\w+}", "[^/]+", channel["address"].partition("{carriage}")[2]) + "$", topic)
    )
    schema = ASYNCAPI_DOCUMENT["channels"][name]["messages"][name]["payload"]
    strict_schema = schema | {"components": ASYNCAPI_DOCUMENT["components"], "unevaluatedProperties": False}
    Draft202012Validator(strict_schema, format_checker=FormatChecker()).validate(payload)
