"""Hypothesis strategies for edge-case JSON."""

from hypothesis import strategies as st

EDGE_CASE_STRINGS = st.sampled_from(
    ["", "\0", "\ud800", "../x.onnx", "x" * 5000, "0001-01-01T00:00:00+23:00", "9999-12-31T23:59:59Z"]
)
SCALARS = (
    st.none() | st.booleans() | st.integers() | st.just(10**400) | st.floats() | st.text(max_size=5) | EDGE_CASE_STRINGS
)
JSON_VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)
