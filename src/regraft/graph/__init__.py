"""The model as immutable plain data: reading and writing configs, and edits from graph to graph."""
