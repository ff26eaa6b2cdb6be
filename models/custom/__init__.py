"""Imports and validates custom models."""
