# Shrinks an image classifier on a v5e TPU VM, in bfloat16. docs/tpu.md has the install.
# After a preemption, run the same command again:
#   morphtools shrink configs/tpu_v5e.yaml
model: gs://your-bucket/model.keras
data: gs://your-bucket/images
out: gs://your-bucket/shrunk

tpu: local
precision: mixed_bfloat16
batch_size: 1024  # 128 on each of 8 chips
steps_per_call: 100
epochs: 30
learning_rate: 0.001

# Half of the cycles that the model takes on a v5e at batch 128.
budget: 50%
cost: tpu_cycles
hardware: v5e
inference_batch: 128
