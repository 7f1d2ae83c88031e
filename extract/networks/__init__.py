"""The torch side of the extractors, imported only when a model is loaded."""
