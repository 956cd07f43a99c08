"""The raw PCM sample formats. The capture process imports this module, so it must not import numpy."""

SAMPLE_BYTES = {
    "u8": 1,
    **dict.fromkeys(("s16le", "s16be"), 2),
    **dict.fromkeys(("s24le", "s24be"), 3),
    **dict.fromkeys(("s24_le", "s32le", "f32le"), 4),
    "f64le": 8,
}
# The other names are FFmpeg's. It has none for ALSA's S24_LE, which is 24 bits in the low bytes of 32.
FORMATS_BY_ALSA_NAME = {"s16_le": "s16le", "s24_3le": "s24le", "s32_le": "s32le", "float_le": "f32le"}
