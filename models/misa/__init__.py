"""MISA-GMC and MISA."""
