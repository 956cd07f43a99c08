"""The shipped model, its recipe and its card."""
