# ResNet-20 for CIFAR-10 (He et al., 2016), with projection shortcuts.
inputs: {data: [128, 3, 32, 32], label: [128]}

blocks:
  normed:
    defaults: {kernel: 3, stride: 1}
    layers:
      - conv: {filters: $filters, kernel: $kernel, stride: $stride, bias: false}
      - batch_norm
  basic:
    - residual:
        - normed: {filters: $filters}
        - relu
        - normed: {filters: $filters}
    - relu
  down:
    - residual:
        layers:
          - normed: {filters: $filters, stride: 2}
          - relu
          - normed: {filters: $filters}
        shortcut:
          - normed: {filters: $filters, kernel: 1, stride: 2}
    - relu

layers:
  - normed: {filters: 16}
  - relu
  - basic: {filters: 16, repeat: 3}
  - down: {filters: 32}
  - basic: {filters: 32, repeat: 2}
  - down: {filters: 64}
  - basic: {filters: 64, repeat: 2}
  - global_pool
  - dense: 10
  - cross_entropy

solver: {optimizer: sgd, lr: 0.001, momentum: 0.9, weight_decay: 0.0005}
