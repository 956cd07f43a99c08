from dataclasses import dataclass, field
from typing import Annotated

import pytest
from msgspec import Meta

from detector.errors import InputError
from detector.settings.detection import DetectionSettings
from detector.settings.parser import parse_document


@dataclass(frozen=True)
class Document:
    sections: dict[str, DetectionSettings] = field(default_factory=dict)
    weights: dict[str, Annotated[float, Meta(ge=0, le=1)]] = field(default_factory=dict)


@pytest.mark.parametrize(
    ("document", "key"),
    [
        ({"sections": {"front": {"hold_s": "2"}, "rear": {"hold_s": "99"}}}, "sections.rear.hold_s"),
        ({"weights": {"front": "0.5", "rear": "99"}}, "weights.rear"),
    ],
)
def test_error_names_dictionary_entry(document, key):
    with pytest.raises(InputError, match=f"^{key}: 99.0 is out of range"):
        parse_document(Document, document)


def test_defaults_become_instance_attributes():
    assert vars(parse_document(DetectionSettings, {"hold_s": "2"})) == vars(DetectionSettings(hold_s=2))
