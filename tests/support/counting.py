from keras import layers


class Counting(layers.Layer):
    """Counts how often it has been traced for training. PyTorch traces nothing."""

    traces = 0

    def compute_output_shape(self, shape):
        return shape

    def call(self, x, training=False):
        is_traced = any(word in type(x).__name__ for word in ("Symbolic", "Tracer"))
        Counting.traces += bool(training) and is_traced
        return x
