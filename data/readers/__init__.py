"""A module for each file format, and the parsing steps common to all tables."""
