# Table 6.10. It hears no shouts.
format: 1
version: environment
network: lstm
units: 256
task: environment
steps: 500
