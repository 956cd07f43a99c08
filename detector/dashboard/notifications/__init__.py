"""Webhooks and pages, which the incident log feeds through a durable queue."""
