"""Makes a deprecation warning from the project's own code an error in each subprocess of a test."""

import warnings

for category in (DeprecationWarning, FutureWarning, PendingDeprecationWarning):
    warnings.filterwarnings("error", category=category, module=r"detector\b")
