# An imagined accelerator that also adds and concatenates branches.
#   morphtools check MODEL --target configs/targets/branching.yaml
version: 1
name: a branching accelerator
max_inputs: 2
max_outputs: 4
input_ranks: [2, 4]
data_format: channels_last
branches: true
skip: [dropout, pad, rescaling, unit_reshape]

first_blocks:
  image_conv: conv2d batch_norm? relu|relu6? max_pool? flatten?

blocks:
  conv: conv2d|separable_conv2d batch_norm? relu|relu6? max_pool|avg_pool|global_avg_pool? flatten?
  depthwise: depthwise_conv2d batch_norm? relu|relu6?
  dense: dense batch_norm? relu|relu6|sigmoid|softmax?
  merge: add|concat batch_norm? relu|relu6? max_pool|avg_pool|global_avg_pool? flatten?
  pool: max_pool|avg_pool|global_avg_pool
