# The paper's table 2.
format: 1
version: paper-shout-noise
network: dbn
units: [512, 512, 512]
features: {kind: mfcc12+energy}
task: shout-noise
learning_rate: 0.001
