# MobileNetV2 (Sandler et al., 2018) at width 1. `clip` is ReLU6.
inputs: {data: [16, 3, 160, 160], label: [16]}

blocks:
  unit:
    defaults: {kernel: 1, stride: 1, depthwise: false}
    layers:
      - conv: {filters: $filters, kernel: $kernel, stride: $stride, depthwise: $depthwise, bias: false}
      - batch_norm
      - clip
  separable:
    defaults: {stride: 1}
    layers:
      - unit: {filters: $hidden, kernel: 3, stride: $stride, depthwise: true}
      - conv: {filters: $filters, kernel: 1, bias: false}
      - batch_norm
  inverted:
    defaults: {stride: 1}
    layers:
      - unit: {filters: $hidden}
      - separable: {hidden: $hidden, filters: $filters, stride: $stride}
  inverted_residual:
    - residual:
        - inverted: {hidden: $hidden, filters: $filters}

layers:
  - unit: {filters: 32, kernel: 3, stride: 2}
  - separable: {hidden: 32, filters: 16}
  - inverted: {hidden: 96, filters: 24, stride: 2}
  - inverted_residual: {hidden: 144, filters: 24}
  - inverted: {hidden: 144, filters: 32, stride: 2}
  - inverted_residual: {hidden: 192, filters: 32, repeat: 2}
  - inverted: {hidden: 192, filters: 64, stride: 2}
  - inverted_residual: {hidden: 384, filters: 64, repeat: 3}
  - inverted: {hidden: 384, filters: 96}
  - inverted_residual: {hidden: 576, filters: 96, repeat: 2}
  - inverted: {hidden: 576, filters: 160, stride: 2}
  - inverted_residual: {hidden: 960, filters: 160, repeat: 2}
  - inverted: {hidden: 960, filters: 320}
  - unit: {filters: 1280}
  - global_pool
  - dropout: 0.2
  - dense: 1000
  - cross_entropy

solver: {optimizer: sgd, lr: 0.001, momentum: 0.9, weight_decay: 0.0005}
