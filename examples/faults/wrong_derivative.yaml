# netwright check examples/faults/wrong_derivative.yaml --plugin examples/faults/wrong_derivative.py
netwright: 1

data:
  train: dataset:fashion-sample/train
  shape: [1, 28, 28]
  std: 255

layers:
  - conv: 16
  - Activation: {name: relu1, function: relu}
  - max_pool
  - dense: 64
  - Activation: {name: tanh1, function: tanh}
  - dense: 10
  - cross_entropy

solver: {lr: 0.01, momentum: 0.9, epochs: 1}
