"""Options, space files, and the configuration that they resolve to."""
