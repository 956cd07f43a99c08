"""Incidents: groups of a carriage's events, and the operators' actions on them."""
