"""From a Keras model to a graph and back, and running it. `internals` holds every private name of Keras."""
