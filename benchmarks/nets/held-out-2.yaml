# ResNeXt-50, 32x4d (Xie et al., 2017).
inputs: {data: [8, 3, 128, 128], label: [8]}

blocks:
  normed:
    defaults: {kernel: 1, stride: 1, groups: 1}
    layers:
      - conv: {filters: $filters, kernel: $kernel, stride: $stride, groups: $groups, bias: false}
      - batch_norm
  branch:
    - normed: {filters: $width}
    - relu
    - normed: {filters: $width, kernel: 3, stride: $stride, groups: 32}
    - relu
    - normed: {filters: $filters}
  bottleneck:
    - residual:
        - branch: {width: $width, filters: $filters, stride: 1}
    - relu
  stage:
    - residual:
        layers:
          - branch: {width: $width, filters: $filters, stride: $stride}
        shortcut:
          - normed: {filters: $filters, stride: $stride}
    - relu
    - bottleneck: {width: $width, filters: $filters, repeat: $more}

layers:
  - normed: {filters: 64, kernel: 7, stride: 2}
  - relu
  - max_pool: {kernel: 3, stride: 2, pad: 1}
  - stage: {width: 128, filters: 256, stride: 1, more: 2}
  - stage: {width: 256, filters: 512, stride: 2, more: 3}
  - stage: {width: 512, filters: 1024, stride: 2, more: 5}
  - stage: {width: 1024, filters: 2048, stride: 2, more: 2}
  - global_pool
  - dense: 1000
  - cross_entropy

solver: {optimizer: sgd, lr: 0.001, momentum: 0.9, weight_decay: 0.0005}
