# Trains the benchmark's ResNet, and shrinks it: morphtools shrink configs/fashion_mnist.yaml
# It needs Debian's dataset-fashion-mnist, or the four .gz files in the folder $FASHION_MNIST.
version: 1

# Functions of fashion_mnist.py, beside this file.
model: fashion_mnist:trained_resnet
data: fashion_mnist:data

budget: 25%
epochs: 3
batch_size: 128
out: runs/fashion_mnist
