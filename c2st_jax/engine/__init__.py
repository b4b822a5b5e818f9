"""Runs many trials of any method: in chunks, compiled once, on every core or device."""
