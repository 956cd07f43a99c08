"""Audio inputs, microphone health checks and the detection loop."""
