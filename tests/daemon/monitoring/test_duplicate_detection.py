from types import SimpleNamespace

import pytest

from detector.daemon.monitoring.duplicate_detection import DuplicateBoxDetector
from tests.support.alerts import MESSAGE_FACTORY
from tests.support.browser import FakeBox


@pytest.mark.parametrize(("second_seq", "expected_codes"), [(7, []), (8, ["duplicate_box"])])
def test_only_advancing_retained_status_is_a_duplicate(second_seq, expected_codes):
    detector, other_box = DuplicateBoxDetector(MESSAGE_FACTORY), FakeBox()
    for seq in (7, second_seq):
        payload = other_box.create_status(seq=seq).encode_payload().encode()
        detector.handle_status(pytest.fail, SimpleNamespace(payload=payload, retain=True))
    assert list(detector.problems) == expected_codes
