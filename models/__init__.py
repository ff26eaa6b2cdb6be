"""The models, their shared components and the training loop. Imports neither Ray nor Optuna."""
