"""Pretrained text and vision encoders."""
