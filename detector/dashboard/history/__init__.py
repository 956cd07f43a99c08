"""Read-only queries of the stored history."""
