# The baseline of tables 5.3 and 5.8.
format: 1
version: nn-10
network: nn
context_frames: 10
