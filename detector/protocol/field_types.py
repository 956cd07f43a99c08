"""The types of message fields, with the constraints that a decoder enforces."""

from datetime import UTC, datetime
from typing import Annotated, Self

import msgspec
from msgspec import Meta

MAX_SAFE_INTEGER = 2**53 - 1  # JavaScript's Number.MAX_SAFE_INTEGER
MAX_SHORT_TEXT_LENGTH = 128
MIN_UNIX_S = datetime(1900, 1, 1, tzinfo=UTC).timestamp()
MAX_UNIX_S = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC).timestamp()

Name = Annotated[str, Meta(pattern=r"^[^/+#\x00-\x1f\x7f-\x9f]{1,64}\Z")]
ShortText = Annotated[str, Meta(max_length=MAX_SHORT_TEXT_LENGTH)]
Count = Annotated[int, Meta(ge=0, le=MAX_SAFE_INTEGER)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Level = Annotated[float, Meta(ge=-1000, le=1000)]
Interval = tuple[Count, Count]  # both bounds are inclusive


class Time(float):
    """Unix seconds in Python, and RFC 3339 text in a message."""

    def __new__(cls, value: float | str) -> Self:
        if isinstance(value, str):
            try:
                value = msgspec.convert(value, Annotated[datetime, Meta(tz=True)]).timestamp()
            except msgspec.ValidationError:
                raise ValueError("not a time with a zone; write it as 2027-01-05T04:30:00.000Z") from None
            if not MIN_UNIX_S <= value <= MAX_UNIX_S:  # format_timestamp would fail
                raise ValueError("this time is out of range; use the years 1900 to 9999")
        return super().__new__(cls, value)


def format_timestamp(unix_s: float) -> str:
    return datetime.fromtimestamp(unix_s, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
