"""The Python API, which converts blocks of samples or a recording to events."""
