"""Checks the model and the microphones of a running box."""
