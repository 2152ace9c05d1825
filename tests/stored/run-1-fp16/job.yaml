netwright: 1
name: small
classes: [top, middle, bottom]
data:
  train:
    shape: [1, 8, 8]
    mean: 75.0
    std: 50.0
    source: ./train.npz
    augment: {flip: true, brightness: 0.1}
    batch: 8
  test:
    shape: [1, 8, 8]
    mean: 75.0
    std: 50.0
    source: ./test.npz
    batch: 8
layers:
  - conv: {name: conv1, from: [data], filters: 4}
  - batch_norm: {name: batch_norm1, from: [conv1]}
  - relu: {name: relu1, from: [batch_norm1]}
  - max_pool: {name: max_pool1, from: [relu1]}
  - dropout: {name: dropout1, from: [max_pool1], ratio: 0.1}
  - dense: {name: dense1, from: [dropout1], units: 3}
  - cross_entropy: {name: cross_entropy1, from: [dense1, label]}
solver:
  lr: 0.05
  schedule: {type: cosine}
  steps: 20
  seed: 3
  momentum: 0.9
  precision: fp16
  loss_scale: 1073741824.0
  on_fault: rollback
  log: {every: 5}
  monitor: {every: 4, pattern: conv}
  test: {every: 4}
  checkpoint: {every: 8}
weights: [./start.safetensors]
