# The 15 classes of tables 6.7 and 6.11.
format: 1
version: compound
network: lstm
units: 256
task: compound
steps: 500
