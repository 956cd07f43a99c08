"""MQTT connections, reconnection, flow control and background subscriptions."""
