# All 60,000 images of Fashion-MNIST. First run `netwright data get fashion-mnist`.
netwright: 1

data:
  train: dataset:fashion-mnist/train
  test: dataset:fashion-mnist/test
  shape: [1, 28, 28]
  mean: 73
  std: 90
  batch: 128
  augment: {flip: true}

blocks:
  unit:
    - conv: {filters: $filters, bias: false}
    - batch_norm
    - relu

layers:
  - unit: {filters: 24}
  - max_pool
  - unit: {filters: 32}
  - residual:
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
  epochs: 7
  warmup: 0.5 epochs
  schedule: cosine
  log: 250
  test: 1 epoch
