"""Devices, threads, streams and memory."""
