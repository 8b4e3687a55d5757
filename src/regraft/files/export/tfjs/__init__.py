"""The model as a TensorFlow.js layers model."""
