"""A deprecation warning from the project's own code fails a test, also in a subprocess."""

import subprocess
import sys
import warnings

import pytest

WARN_CODE = "import warnings; warnings.warn_explicit('old', DeprecationWarning, 'file.py', 1, module={!r})"


def test_own_deprecation_warning_raises():
    with pytest.raises(DeprecationWarning):
        warnings.warn_explicit("old", DeprecationWarning, "file.py", 1, module="detector.cli.run")


@pytest.mark.parametrize(("module", "expected_status"), [("detector.cli.run", 1), ("detector.cli", 1), ("numpy", 0)])
def test_subprocess_fails_only_on_own_deprecation_warning(module, expected_status):
    result = subprocess.run([sys.executable, "-c", WARN_CODE.format(module)], capture_output=True)
    assert result.returncode == expected_status
