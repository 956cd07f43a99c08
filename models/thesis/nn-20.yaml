# Table 5.8.
format: 1
version: nn-20
network: nn
context_frames: 20
