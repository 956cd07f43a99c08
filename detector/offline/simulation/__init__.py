"""Simulated rides and voices with exact labels. Does not import torch."""
