"""The training loop, its data loading and model serialization."""
