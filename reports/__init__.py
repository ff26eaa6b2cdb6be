"""Tables, statistics and HTML reports, built only from a run directory's exported tables."""
