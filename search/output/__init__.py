"""Everything that a run prints or exports."""
