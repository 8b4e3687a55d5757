"""Weights that outlive models: the cache, which edit keeps which, and their optimizer slots."""
