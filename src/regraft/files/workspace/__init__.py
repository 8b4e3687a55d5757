"""The `.regraft` file. docs/workspace.md describes its format."""
