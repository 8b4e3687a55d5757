"""What there is to see in a model: pictures of its layers, and how its predictions turn out."""
