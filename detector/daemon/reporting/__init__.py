"""Builds and sends the alert, phase and status messages of a box."""
