"""Imports each benchmark to detect stale imports. The benchmarks are too slow to run here."""

import importlib

import pytest

from tests.support.machine import PROJECT_ROOT

BENCHMARK_NAMES = sorted(path.stem for path in (PROJECT_ROOT / "benchmarks").glob("[a-z]*.py"))


@pytest.mark.slow
@pytest.mark.parametrize("name", BENCHMARK_NAMES)
def test_benchmark_imports_with_docstring(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__
