# Table 5.15.
format: 1
version: cnn
network: cnn
features: {kind: mfsc}
context_frames: 50
maps: 50
filter: [5, 15]
pooling: [10, 10]
