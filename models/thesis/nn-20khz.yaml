# Table 5.3. It needs recordings that hold this band.
format: 1
version: nn-20khz
network: nn
features: {sample_rate_hz: 44100, high_hz: 20000}
