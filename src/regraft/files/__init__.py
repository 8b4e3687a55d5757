"""Workspaces, readers and exporters."""
