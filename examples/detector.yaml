# A small YOLO detector. It has no data of its own; to train it on yours:
#   netwright init IMAGES --from examples/detector.yaml
netwright: 1

data:
  train: ""
  shape: [3, 96, 96]
  std: 255
  boxes: 20
  batch: 16
  augment: {flip: true, jitter: 0.1, hsv: [0.1, 1.3, 1.3]}

blocks:
  unit:
    - conv: {filters: $filters, stride: $stride, bias: false}
    - batch_norm
    - relu

layers:
  - unit: {filters: 16, stride: 2}
  - unit: {filters: 32, stride: 2}
  - unit: {filters: 48, stride: 2}
  - unit: {filters: 48, stride: 1}
  - unit: {filters: 96, stride: 2}
  - unit: {filters: 96, stride: 1}
  - conv: {filters: 18, kernel: 1}  # anchors x (classes + 5)
  - yolo: {classes: 1, anchors: [[16, 32], [32, 16], [32, 32]], scale_xy: 1.1, anchors_above: 0.5}
  - suppress
