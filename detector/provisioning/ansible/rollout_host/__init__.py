"""Runs one step of rollout.yaml on a machine, with the system's Python and its standard library only.

`provision` packs this package as a zip application, so its imports are relative.
"""
