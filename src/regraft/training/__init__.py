"""The training loop, its thread, and the history across edits."""
