"""Trains a model from a corpus and a recipe. Only this package and `thesis` import torch."""
