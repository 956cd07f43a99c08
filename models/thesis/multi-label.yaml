# Tables 7.2 and 7.3.
format: 1
version: multi-label
network: lstm
units: 256
task: multi-label
steps: 500
