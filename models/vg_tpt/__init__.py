"""VG-TPT."""
