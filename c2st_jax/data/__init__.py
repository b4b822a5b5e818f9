"""From what users pass, or save, to checked arrays."""
