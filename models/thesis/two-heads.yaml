# Equations 7.10 and 7.11, which the thesis proposes and does not try.
format: 1
version: two-heads
network: lstm
units: 256
task: two-heads
steps: 500
