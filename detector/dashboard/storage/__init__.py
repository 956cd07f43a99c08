"""The SQLite database of the dashboard, its schema and its retention policy."""
