version: 1
model: nets:build
data: nets:load
budget: 300M
out: small
epochs: 5
batch_size: 32
steps_per_epoch: 100
learning_rate: 1e-3
round_to: 8
cost: latency
score: group_lasso
l1_fraction: 0.25
hardware: V100
inference_batch: 8
keep: stem
tie: [[a, b]]
input_boundary: [c]
output_boundary: [d, e]
loss: sparse_categorical_crossentropy
from_logits: true
metrics: [accuracy]
rescale: 1/255
validation_split: 10%
seed: 7
