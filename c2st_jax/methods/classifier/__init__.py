"""The classifier tests."""
