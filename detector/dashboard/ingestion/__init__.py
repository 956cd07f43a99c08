"""Turns the messages of boxes into events, with what the fleet knows of their clocks and their health."""
