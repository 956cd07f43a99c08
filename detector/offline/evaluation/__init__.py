"""Scores a model against label tracks, and fits its settings to a line."""
