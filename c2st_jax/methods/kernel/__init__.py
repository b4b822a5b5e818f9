"""The kernel tests."""
