# netwright train examples/faults/variance_by_power.yaml --plugin examples/faults/variance_by_power.py
netwright: 1

data:
  train: dataset:fashion-sample/train
  test: dataset:fashion-sample/test
  shape: [1, 28, 28]
  std: 255
  batch: 32

layers:
  - conv: {filters: 8, stride: 2}
  - PowerNorm: {name: norm}
  - relu
  - dense: 10
  - cross_entropy

solver: {lr: 0.01, momentum: 0.9, steps: 100}
