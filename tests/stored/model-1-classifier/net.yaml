netwright: 1
name: classifier
classes: [top, middle, bottom]
inputs:
  data: [1, 3, 12, 12]
preprocess:
  shape: [3, 14, 14]
  channel_order: bgr
  mean: ./net.mean.npy
  std: 60.0
  crop: [12, 12]
layers:
  - conv: {name: conv1, from: [data], filters: 8}
  - lrn: {name: lrn1, from: [conv1]}
  - batch_norm: {name: batch_norm1, from: [lrn1]}
  - binary_conv: {name: residual1.binary_conv1, from: [batch_norm1], filters: 8, scale: filter}
  - batch_norm: {name: residual1.batch_norm1, from: [residual1.binary_conv1]}
  - add: {name: residual1.sum, from: [residual1.batch_norm1, batch_norm1]}
  - relu: {name: relu1, from: [residual1.sum]}
  - max_pool: {name: max_pool1, from: [relu1]}
  - conv: {name: conv2, from: [max_pool1], stride: [2], filters: 6, groups: 2}
  - avg_pool: {name: avg_pool1, from: [conv2]}
  - dropout: {name: dropout1, from: [avg_pool1], ratio: 0.2}
  - dense: {name: dense1, from: [dropout1], units: 3}
  - softmax: {name: softmax1, from: [dense1]}
weights: [./net.safetensors]
