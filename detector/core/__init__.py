"""Converts samples to events. It has no I/O, clock or thread: time is a sample count."""
