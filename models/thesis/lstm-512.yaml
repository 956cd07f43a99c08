# Tables 5.18 and 5.20.
format: 1
version: lstm-512
network: lstm
units: 512
steps: 500
