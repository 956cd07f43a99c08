# Table 5.2.
format: 1
version: nn-mfsc
network: nn
features: {kind: mfsc}
