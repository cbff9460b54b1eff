# The demo as a run config: morphtools shrink configs/digits.yaml
# Paths are relative to this file. docs/command.md lists every key.
version: 1

# A .keras or .h5 file, or a module:function that returns a model.
model: morphtools.demo:trained_resnet

# An .npz file, a folder of images, or a module:function that returns (train, validation).
data: morphtools.demo:digits

# A share of the model's FLOPs, or a number of FLOPs such as 300M.
budget: 25%

epochs: 30
batch_size: 64
out: runs/digits
