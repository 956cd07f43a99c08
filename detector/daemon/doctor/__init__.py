"""Checks a box end to end, with the daemon's own parts."""
