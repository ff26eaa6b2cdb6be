"""Decides which job runs next, and which stops early. Only this package imports Optuna."""
