# DenseNet-121 (Huang et al., 2017). No kernel or choice is tuned on it.
inputs: {data: [8, 3, 128, 128], label: [8]}

blocks:
  unit:
    - batch_norm
    - relu
    - conv: {filters: $filters, kernel: $kernel, bias: false}
  dense_layer:
    - unit: {filters: 128, kernel: 1}
    - unit: {filters: 32, kernel: 3, name: grown}
    - concat: [$input, grown]
  transition:
    - unit: {filters: $filters, kernel: 1}
    - avg_pool

layers:
  - conv: {filters: 64, kernel: 7, stride: 2, bias: false}
  - batch_norm
  - relu
  - max_pool: {kernel: 3, stride: 2, pad: 1}
  - dense_layer: {repeat: 6}
  - transition: {filters: 128}
  - dense_layer: {repeat: 12}
  - transition: {filters: 256}
  - dense_layer: {repeat: 24}
  - transition: {filters: 512}
  - dense_layer: {repeat: 16}
  - batch_norm
  - relu
  - global_pool
  - dense: 1000
  - cross_entropy

solver: {optimizer: sgd, lr: 0.001, momentum: 0.9, weight_decay: 0.0005}
