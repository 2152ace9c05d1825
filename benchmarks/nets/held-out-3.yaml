# VGG-11 (Simonyan and Zisserman, 2015) with batch norm, and global pooling in place of its wide
# dense layers. No kernel or choice is tuned on it.
inputs: {data: [8, 3, 96, 96], label: [8]}

blocks:
  unit:
    - conv: {filters: $filters, bias: false}
    - batch_norm
    - relu

layers:
  - unit: {filters: 64}
  - max_pool
  - unit: {filters: 128}
  - max_pool
  - unit: {filters: 256, repeat: 2}
  - max_pool
  - unit: {filters: 512, repeat: 2}
  - max_pool
  - unit: {filters: 512, repeat: 2}
  - max_pool
  - global_pool
  - dense: 1000
  - cross_entropy

solver: {optimizer: sgd, lr: 0.001, momentum: 0.9, weight_decay: 0.0005}
