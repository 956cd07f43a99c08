"""Typed, frozen settings from YAML, the environment and flags. A field's name is its key, unless `name=` maps it."""
