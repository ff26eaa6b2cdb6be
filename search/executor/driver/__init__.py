"""The process that the user starts. It owns the ledger, and imports no Ray."""
