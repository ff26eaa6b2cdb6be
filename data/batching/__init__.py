"""Builds a model's input batches from a split."""
