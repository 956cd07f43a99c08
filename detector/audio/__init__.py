"""Audio sources, and the conversion of their samples to a model's input format."""
