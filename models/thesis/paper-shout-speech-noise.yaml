# The paper's table 3.
format: 1
version: paper-shout-speech-noise
network: dbn
units: [512, 512, 512]
features: {kind: mfcc12+energy}
task: shout-speech-noise
learning_rate: 0.001
