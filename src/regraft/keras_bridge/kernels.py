def note_trace() -> None:
    pass
