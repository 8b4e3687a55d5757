"""Planning edits: the editor's methods for them, batches, previews and undo."""
