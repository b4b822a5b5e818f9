"""Which of two variables causes the other."""
