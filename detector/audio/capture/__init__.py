"""Captures a microphone or a network stream in a child process, which imports no numpy."""
