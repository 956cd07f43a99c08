"""The operators' dashboard: a process that subscribes to MQTT and serves a web page."""
