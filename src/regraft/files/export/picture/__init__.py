"""The graph as SVG."""
