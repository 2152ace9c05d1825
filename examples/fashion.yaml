# A small net on the 5,000 Fashion-MNIST images that come with netwright.
netwright: 1

data:
  train: dataset:fashion-sample/train
  test: dataset:fashion-sample/test
  shape: [1, 28, 28]
  mean: 73
  std: 90
  batch: 64
  augment: {flip: true, shift: 1}

blocks:
  unit:
    - conv: {filters: $filters, bias: false}
    - batch_norm
    - relu

layers:
  - unit: {filters: 16}
  - max_pool
  - unit: {filters: 32}
  - max_pool
  - unit: {filters: 64}
  - dropout: 0.2
  - dense: 10
  - cross_entropy: {label_smoothing: 0.1}

solver:
  optimizer: adamw
  lr: 0.005
  weight_decay: 0.05
  epochs: 6
  warmup: 1 epoch
  schedule: cosine
  test: 1 epoch
