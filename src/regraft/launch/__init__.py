"""Starting JupyterLab on a notebook."""
