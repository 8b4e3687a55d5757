"""Moving weights from one model, editor or file into another model or editor."""
