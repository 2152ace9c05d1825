netwright: 1
name: detector
classes: [near, far]
inputs:
  data: [1, 3, 16, 16]
preprocess:
  resize: letterbox
  std: 255.0
layers:
  - conv: {name: conv1, from: [data], stride: [4], filters: 6}
  - batch_norm: {name: batch_norm1, from: [conv1]}
  - relu: {name: relu1, from: [batch_norm1], slope: 0.1}
  - max_pool: {name: max_pool1, from: [relu1]}
  - conv: {name: conv2, from: [max_pool1], kernel: [1], filters: 14}
  - yolo_loss: {name: yolo1_loss, from: [conv2, label, data], phases: [train], classes: 2, anchors: [[4.0, 8.0], [8.0, 4.0]]}
  - yolo_boxes: {name: yolo1, from: [conv2, data], classes: 2, anchors: [[4.0, 8.0], [8.0, 4.0]]}
  - suppress: {name: suppress1, from: [yolo1]}
weights: [./net.safetensors]
