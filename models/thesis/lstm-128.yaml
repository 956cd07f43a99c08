# Tables 5.18 and 5.20.
format: 1
version: lstm-128
network: lstm
units: 128
steps: 500
