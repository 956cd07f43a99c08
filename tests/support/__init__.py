"""Real parts for tests and benchmarks to run against, all on loopback."""
