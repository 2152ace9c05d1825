# netwright check examples/faults/one_slot.yaml --plugin examples/faults/one_slot.py
netwright: 1

data:
  train: dataset:fashion-sample/train
  shape: [1, 28, 28]
  std: 255

layers:
  - CentreCrop: {name: crop, margin: 2}
  - conv: 16
  - relu
  - max_pool
  - dense: 10
  - cross_entropy

solver: {lr: 0.01, momentum: 0.9, epochs: 1}
