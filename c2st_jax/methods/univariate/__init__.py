"""The rank tests."""
