"""Runs jobs through Ray. Each subpackage belongs to one kind of process."""
