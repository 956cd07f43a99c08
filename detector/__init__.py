"""Detects screams and shouts in a metro carriage, and classifies the train's phase.

    from detector import Detector, scan

`Detector` takes live audio in blocks, and `scan` takes a recording.
"""

from typing import TYPE_CHECKING

__all__ = ["Detector", "FoundPhase", "FoundShout", "InputError", "PhaseEvent", "ShoutEvent", "scan"]

if TYPE_CHECKING:
    from detector.api.facade import Detector, FoundPhase, FoundShout, InputError, PhaseEvent, ShoutEvent, scan
else:

    def __getattr__(name):
        """Import the API on first use, because numpy and onnxruntime are slow to import."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from detector.api import facade

        return getattr(facade, name)

    def __dir__():
        return [*globals(), *__all__]
