"""Which axis of which weight follows which channels, and where an edit takes each channel."""
