"""Benchmarks that take minutes. Run each from the project root: python -m benchmarks.NAME --help"""
