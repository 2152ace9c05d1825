# Uses the layer in plugin.py: add `--plugin examples/plugin.py` to each command.
netwright: 1

data:
  train: dataset:fashion-sample/train
  test: dataset:fashion-sample/test
  shape: [1, 28, 28]
  std: 255

layers:
  - conv: {filters: 32, stride: 2}
  - relu
  - SqueezeExcite: {channels: 32}
  - max_pool
  - dense: 10
  - cross_entropy

solver: {optimizer: adamw, lr: 0.01, epochs: 5, schedule: cosine}
