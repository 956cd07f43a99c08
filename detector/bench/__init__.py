"""Measures the latency of each stage, from a known sound onset through the real daemon and broker to a subscriber."""
