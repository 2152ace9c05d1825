# netwright check examples/faults/padded_fast_path.yaml --plugin examples/faults/padded_fast_path.py
netwright: 1

data:
  train: dataset:fashion-sample/train
  shape: [1, 28, 28]
  std: 255

layers:
  - conv: {filters: 16, stride: 2}
  - batch_norm
  - SignConv: {name: unpadded, channels: 16, pad: 0}
  - batch_norm
  - SignConv: {name: padded, channels: 16, pad: 1}
  - batch_norm
  - dense: 10
  - cross_entropy

solver: {lr: 0.01, momentum: 0.9, epochs: 1}
