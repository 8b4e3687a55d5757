"""Moving between revisions: edits, batches, undo and redo."""
