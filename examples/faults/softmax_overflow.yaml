# netwright train examples/faults/softmax_overflow.yaml --plugin examples/faults/softmax_overflow.py
netwright: 1

data:
  train: dataset:fashion-sample/train
  test: dataset:fashion-sample/test
  shape: [1, 28, 28]
  std: 32
  batch: 32

layers:
  - conv: {filters: 32, stride: 2}
  - relu
  - dense: 10
  - PlainSoftmax: {name: softmax}
  - log_loss

solver: {optimizer: adam, lr: 0.01, steps: 100}
