"""From the journal to Python that repeats it."""
