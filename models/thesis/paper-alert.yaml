# The paper's table 1.
format: 1
version: paper-alert
network: dbn
units: [512, 512, 512]
features: {kind: mfcc12+energy}
task: alert
learning_rate: 0.001
