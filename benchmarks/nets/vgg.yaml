# VGG-11 (Simonyan and Zisserman, 2015) with batch norm, at half its width, for CIFAR-10. No kernel
# or choice was tuned on it.
inputs: {data: [128, 3, 32, 32], label: [128]}

blocks:
  unit:
    - conv: {filters: $filters, bias: false}
    - batch_norm
    - relu

layers:
  - unit: {filters: 32}
  - max_pool
  - unit: {filters: 64}
  - max_pool
  - unit: {filters: 128, repeat: 2}
  - max_pool
  - unit: {filters: 256, repeat: 2}
  - max_pool
  - unit: {filters: 256, repeat: 2}
  - max_pool
  - dense: 10
  - cross_entropy

solver: {optimizer: sgd, lr: 0.001, momentum: 0.9, weight_decay: 0.0005}
