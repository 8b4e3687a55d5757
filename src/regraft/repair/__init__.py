"""Keeping what was learned across an edit: channel maps, identity for new layers, and the refit."""
