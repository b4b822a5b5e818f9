"""How large a difference is, for one pair of samples or for many batches against one reference."""
