"""From the terms of Keras 2 and TensorFlow.js to those of Keras 3."""
