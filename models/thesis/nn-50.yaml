# Table 5.8.
format: 1
version: nn-50
network: nn
context_frames: 50
