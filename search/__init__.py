"""The command line, space files, the ledger, sampling, pruning and the Ray driver."""
