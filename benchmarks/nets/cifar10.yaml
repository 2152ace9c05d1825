# Caffe's cifar10_full, but with LRN across channels.
inputs: {data: [100, 3, 32, 32], label: [100]}
layers:
  - conv: {filters: 32, kernel: 5}
  - max_pool: {kernel: 3, stride: 2, rounding: ceil}
  - relu
  - lrn: {size: 3, alpha: 5e-5}
  - conv: {filters: 32, kernel: 5}
  - relu
  - avg_pool: {kernel: 3, stride: 2, rounding: ceil}
  - lrn: {size: 3, alpha: 5e-5}
  - conv: {filters: 64, kernel: 5}
  - relu
  - avg_pool: {kernel: 3, stride: 2, rounding: ceil}
  - dense: 10
  - cross_entropy
solver: {optimizer: sgd, lr: 0.001, momentum: 0.9, weight_decay: 0.0005}
