"""TensorFlow's and Keras's models."""
