"""Metrics, the health endpoint, and checks for expiring certificates and duplicate boxes."""
