import os

# Only oneDNN runs channels first on a CPU, and TensorFlow leaves it off on older processors.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
