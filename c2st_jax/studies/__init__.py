"""Power studies: their settings, results, plans and storage."""
