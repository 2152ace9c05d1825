# EfficientNet-B0 (Tan and Le, 2019), without stochastic depth.
inputs: {data: [12, 3, 128, 128], label: [12]}

blocks:
  unit:
    defaults: {kernel: 1, stride: 1, depthwise: false}
    layers:
      - conv: {filters: $filters, kernel: $kernel, stride: $stride, depthwise: $depthwise, bias: false}
      - batch_norm
      - silu
  squeeze_excitation:
    - global_pool
    - conv: {filters: $squeezed, kernel: 1}
    - silu
    - conv: {filters: $filters, kernel: 1}
    - sigmoid
    - product: {from: $input, broadcast: true}
  separable:
    - unit: {filters: $hidden, kernel: $kernel, stride: $stride, depthwise: true}
    - squeeze_excitation: {squeezed: $squeezed, filters: $hidden}
    - conv: {filters: $filters, kernel: 1, bias: false}
    - batch_norm
  inverted:
    defaults: {stride: 1}
    layers:
      - unit: {filters: $hidden}
      - separable: {hidden: $hidden, squeezed: $squeezed, filters: $filters, kernel: $kernel, stride: $stride}
  inverted_residual:
    - residual:
        - inverted: {hidden: $hidden, squeezed: $squeezed, filters: $filters, kernel: $kernel}

layers:
  - unit: {filters: 32, kernel: 3, stride: 2}
  - separable: {hidden: 32, squeezed: 8, filters: 16, kernel: 3, stride: 1}
  - inverted: {hidden: 96, squeezed: 4, filters: 24, kernel: 3, stride: 2}
  - inverted_residual: {hidden: 144, squeezed: 6, filters: 24, kernel: 3}
  - inverted: {hidden: 144, squeezed: 6, filters: 40, kernel: 5, stride: 2}
  - inverted_residual: {hidden: 240, squeezed: 10, filters: 40, kernel: 5}
  - inverted: {hidden: 240, squeezed: 10, filters: 80, kernel: 3, stride: 2}
  - inverted_residual: {hidden: 480, squeezed: 20, filters: 80, kernel: 3, repeat: 2}
  - inverted: {hidden: 480, squeezed: 20, filters: 112, kernel: 5}
  - inverted_residual: {hidden: 672, squeezed: 28, filters: 112, kernel: 5, repeat: 2}
  - inverted: {hidden: 672, squeezed: 28, filters: 192, kernel: 5, stride: 2}
  - inverted_residual: {hidden: 1152, squeezed: 48, filters: 192, kernel: 5, repeat: 3}
  - inverted: {hidden: 1152, squeezed: 48, filters: 320, kernel: 3}
  - unit: {filters: 1280}
  - global_pool
  - dropout: 0.2
  - dense: 1000
  - cross_entropy

solver: {optimizer: sgd, lr: 0.001, momentum: 0.9, weight_decay: 0.0005}
