"""Generates the settings, certificates and broker configuration of a whole fleet from one file."""
