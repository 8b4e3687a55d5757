"""Adapting, checking and sampling the user's data."""
