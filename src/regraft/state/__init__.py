"""The one owner of an editor's state, and what it is made of."""
