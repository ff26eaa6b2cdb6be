"""Data sets: readers, the cache, batching and metrics. Only `batching` imports torch."""
