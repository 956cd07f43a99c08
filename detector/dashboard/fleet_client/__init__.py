"""The `fleet` command: an HTTP client of a running dashboard, which needs none of the dashboard's dependencies."""
