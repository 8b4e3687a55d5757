"""The public face. It delegates."""
