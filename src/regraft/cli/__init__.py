"""The command line, and starting JupyterLab on a notebook for it."""
