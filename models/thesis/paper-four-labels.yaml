# The paper's four labels, for which it gives no result.
format: 1
version: paper-four-labels
network: dbn
units: [512, 512, 512]
features: {kind: mfcc12+energy}
task: four-labels
learning_rate: 0.001
