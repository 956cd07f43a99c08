# Table 5.3.
format: 1
version: nn-4khz
network: nn
features: {high_hz: 4000}
