"""The C2ST score of simulation-based inference."""
