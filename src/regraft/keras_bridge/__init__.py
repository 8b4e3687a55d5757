"""Shapes, building and adopting variables. The only package that uses private or backend API."""
