# Table 5.20, configuration iii.
format: 1
version: lstm-256-streaming
network: lstm
units: 256
training: streaming
steps: 500
