"""A cache of the built-in check, for tests that start many boxes in one process."""

import hashlib
from contextlib import contextmanager
from unittest.mock import patch

from detector.daemon.remote_control import effective_config
from detector.daemon.self_test.model_check import run_model_check

_results_by_hash = {}


def _run_cached_check(model):
    digest = hashlib.sha256(model.path.read_bytes()).digest()
    _results_by_hash[digest] = _results_by_hash.get(digest) or run_model_check(model)
    return _results_by_hash[digest]


@contextmanager
def cache_model_check():
    with patch.object(effective_config, "run_model_check", _run_cached_check):
        yield
