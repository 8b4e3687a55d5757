"""The model as Python code."""
