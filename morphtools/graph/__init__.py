"""The flat graph of TensorFlow ops, which knows nothing of Keras."""
