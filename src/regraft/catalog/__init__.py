"""The layers and other Keras objects that the page offers, read from their signatures and docstrings."""
