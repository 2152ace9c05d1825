# The float twin of fashion-binary.yaml: ReLU and a float convolution in place of each binary one.
netwright: 1

data:
  train: dataset:fashion-mnist/train
  test: dataset:fashion-mnist/test
  shape: [1, 28, 28]
  mean: 73
  std: 90
  batch: 128

blocks:
  unit:
    - residual:
        - relu
        - conv: {filters: 64, bias: false}
        - batch_norm

layers:
  - conv: {filters: 64, kernel: 3, stride: 2, bias: false}
  - batch_norm
  - unit
  - max_pool
  - batch_norm
  - unit: {repeat: 2}
  - relu
  - dense: 10
  - cross_entropy: {label_smoothing: 0.1}

solver:
  optimizer: adam
  lr: 0.005
  epochs: 3
  warmup: 100
  schedule: cosine
  log: 100
  test: 1 epoch
