"""The ledger, and the state that is replayed from it."""
