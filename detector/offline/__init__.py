"""Offline tools: simulation, evaluation and training. Nothing here runs on a box."""
