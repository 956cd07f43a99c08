"""Every message, topic and problem code, and MQTT connections."""
