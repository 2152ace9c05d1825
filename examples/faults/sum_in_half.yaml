# netwright train examples/faults/sum_in_half.yaml --plugin examples/faults/sum_in_half.py
netwright: 1

data:
  train: dataset:fashion-sample/train
  test: dataset:fashion-sample/test
  shape: [1, 28, 28]
  batch: 32

layers:
  - conv: {filters: 8}
  - relu
  - Centre: {name: centre}
  - batch_norm
  - max_pool
  - dense: 10
  - cross_entropy

solver: {optimizer: adam, lr: 0.001, steps: 50, precision: fp16}
