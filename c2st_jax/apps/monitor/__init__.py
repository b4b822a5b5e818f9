"""Watches a stream for a change from a reference, with a bounded chance of ever raising a false alarm."""
