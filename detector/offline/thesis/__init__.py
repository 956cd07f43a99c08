"""The systems of Laffitte's thesis and paper, trained on labelled recordings."""
