"""The experiments and applications of the papers."""
