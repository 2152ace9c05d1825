# YOLOv4 (Bochkovskiy et al., 2020) for 80 classes. The mean square of each head stands in for its
# loss, so that the PyTorch twin does the very same work.
inputs: {data: [2, 3, 192, 192]}

blocks:
  mish_unit:
    defaults: {kernel: 1, stride: 1}
    layers:
      - conv: {filters: $filters, kernel: $kernel, stride: $stride, bias: false}
      - batch_norm
      - mish
  leaky_unit:
    defaults: {kernel: 1, stride: 1}
    layers:
      - conv: {filters: $filters, kernel: $kernel, stride: $stride, bias: false}
      - batch_norm
      - relu: 0.1
  stage:
    - mish_unit: {filters: $filters, kernel: 3, stride: 2, name: down}
    - mish_unit: {filters: $width, name: bypass}
    - mish_unit: {filters: $width, from: down}
    - residual:
        repeat: $blocks
        layers:
          - mish_unit: {filters: $half}
          - mish_unit: {filters: $width, kernel: 3}
    - mish_unit: {filters: $width}
    - concat: bypass
    - mish_unit: {filters: $filters}
  pair:
    - leaky_unit: {filters: $double, kernel: 3}
    - leaky_unit: {filters: $filters}
  neck:
    - leaky_unit: {filters: $filters}
    - pair: {filters: $filters, double: $double, repeat: $pairs}
  pyramid:
    - max_pool: {kernel: 5, stride: 1, pad: 2, name: small}
    - max_pool: {kernel: 9, stride: 1, pad: 4, from: $input, name: medium}
    - max_pool: {kernel: 13, stride: 1, pad: 6, from: $input, name: large}
    - concat: [large, medium, small, $input]
  top_down:
    - leaky_unit: {filters: $filters}
    - upsample: {name: up}
    - leaky_unit: {filters: $filters, from: $lateral}
    - concat: up
    - neck: {filters: $filters, double: $double, pairs: 2}
  bottom_up:
    - leaky_unit: {filters: $filters, kernel: 3, stride: 2}
    - concat: $lateral
    - neck: {filters: $filters, double: $double, pairs: 2}
  head:
    - leaky_unit: {filters: $filters, kernel: 3}
    - conv: {filters: 255, kernel: 1}
    - power: 2
    - reduce: {mode: mean, axis: 0, loss_weight: 1}

layers:
  - mish_unit: {filters: 32, kernel: 3}
  - stage: {filters: 64, half: 32, width: 64, blocks: 1}
  - stage: {filters: 128, half: 64, width: 64, blocks: 2}
  - stage: {filters: 256, half: 128, width: 128, blocks: 8, name: c3}
  - stage: {filters: 512, half: 256, width: 256, blocks: 8, name: c4}
  - stage: {filters: 1024, half: 512, width: 512, blocks: 4}
  - neck: {filters: 512, double: 1024, pairs: 1}
  - pyramid
  - neck: {filters: 512, double: 1024, pairs: 1, name: p5}
  - top_down: {filters: 256, double: 512, lateral: c4, name: p4}
  - top_down: {filters: 128, double: 256, lateral: c3, name: p3}
  - head: {filters: 256}
  - bottom_up: {filters: 256, double: 512, lateral: p4, from: p3, name: n4}
  - head: {filters: 512}
  - bottom_up: {filters: 512, double: 1024, lateral: p5, from: n4}
  - head: {filters: 1024}

solver: {optimizer: sgd, lr: 0.001, momentum: 0.9, weight_decay: 0.0005}
