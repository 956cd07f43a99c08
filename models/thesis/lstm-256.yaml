# Tables 5.18 and 5.20.
format: 1
version: lstm-256
network: lstm
units: 256
steps: 500
