"""Reading models that other programs wrote. No code in a file is run."""
