# An imagined edge accelerator that runs one chain of fused blocks.
#   morphtools check MODEL --target configs/targets/sequential.yaml
version: 1
name: a sequential accelerator
max_inputs: 1
max_outputs: 1
input_ranks: [2, 4]
data_format: channels_last
branches: false
skip: [dropout, rescaling, unit_reshape]

# Where the input has 1 or 3 channels, the first block runs on an image front end.
first_blocks:
  image_conv: conv2d batch_norm? relu|relu6? max_pool? flatten?

blocks:
  conv: conv2d|separable_conv2d batch_norm? relu|relu6? max_pool|global_avg_pool? flatten?
  pool_first: conv2d|separable_conv2d max_pool batch_norm? relu|relu6? flatten?
  depthwise: depthwise_conv2d batch_norm? relu|relu6?
  dense: dense batch_norm? relu|relu6|softmax?
