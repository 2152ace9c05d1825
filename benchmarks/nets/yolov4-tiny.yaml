# YOLOv4-tiny (Bochkovskiy et al., 2020) for 80 classes. The mean square of each head stands in for
# its loss, so that the PyTorch twin does the very same work.
inputs: {data: [4, 3, 416, 416]}

blocks:
  unit:
    defaults: {kernel: 3, stride: 1}
    layers:
      - conv: {filters: $filters, kernel: $kernel, stride: $stride, bias: false}
      - batch_norm
      - relu: 0.1
  partial:
    - narrow: {starts: $half, stops: [null]}
    - unit: {filters: $half, name: first}
    - unit: {filters: $half}
    - concat: first
    - unit: {filters: $filters, kernel: 1}
  head:
    - unit: {filters: $filters}
    - conv: {filters: 255, kernel: 1}
    - power: 2
    - reduce: {mode: mean, axis: 0, loss_weight: 1}

layers:
  - unit: {filters: 32, stride: 2}
  - unit: {filters: 64, stride: 2}
  - unit: {filters: 64, name: stage1}
  - partial: {filters: 64, half: 32, name: inner1}
  - concat: [stage1, inner1]
  - max_pool
  - unit: {filters: 128, name: stage2}
  - partial: {filters: 128, half: 64, name: inner2}
  - concat: [stage2, inner2]
  - max_pool
  - unit: {filters: 256, name: stage3}
  - partial: {filters: 256, half: 128, name: inner3}
  - concat: [stage3, inner3]
  - max_pool
  - unit: {filters: 512}
  - unit: {filters: 256, kernel: 1, name: neck}
  - head: {filters: 512}
  - unit: {filters: 128, kernel: 1, from: neck}
  - upsample
  - concat: inner3
  - head: {filters: 256}

solver: {optimizer: sgd, lr: 0.001, momentum: 0.9, weight_decay: 0.0005}
