# Table 5.10.
format: 1
version: dbn
network: dbn
units: 128
