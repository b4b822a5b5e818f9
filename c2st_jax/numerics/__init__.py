"""Numerical building blocks that know nothing of particular tests."""
