"""The entry points under Keras's JAX backend, which analyse in a child process on TensorFlow."""
