# Yolo-Fastest 1.1 (dog-qiuqiu, 2021) for 80 classes. The mean square of each head stands in for its
# loss, so that the PyTorch twin does the very same work.
inputs: {data: [8, 3, 320, 320]}

blocks:
  unit:
    defaults: {kernel: 1, stride: 1, depthwise: false}
    layers:
      - conv: {filters: $filters, kernel: $kernel, stride: $stride, depthwise: $depthwise, bias: false}
      - batch_norm
      - relu: 0.1
  separable:
    defaults: {kernel: 3, stride: 1}
    layers:
      - unit: {filters: $hidden, kernel: $kernel, stride: $stride, depthwise: true}
      - conv: {filters: $filters, kernel: 1, bias: false}
      - batch_norm
  inverted:
    defaults: {stride: 1}
    layers:
      - unit: {filters: $hidden}
      - separable: {hidden: $hidden, filters: $filters, stride: $stride}
  inverted_residual:
    - residual:
        - inverted: {hidden: $hidden, filters: $filters}
        - dropout: 0.15
  pyramid:
    - max_pool: {kernel: 3, stride: 1, pad: 1, name: small}
    - max_pool: {kernel: 5, stride: 1, pad: 2, from: $input, name: medium}
    - max_pool: {kernel: 9, stride: 1, pad: 4, from: $input, name: large}
    - concat: [large, medium, small, $input]
  head:
    - separable: {hidden: $filters, filters: $filters, kernel: 5, repeat: 2}
    - conv: {filters: 255, kernel: 1}
    - power: 2
    - reduce: {mode: mean, axis: 0, loss_weight: 1}

layers:
  - unit: {filters: 8, kernel: 3, stride: 2}
  - inverted: {hidden: 8, filters: 4}
  - inverted_residual: {hidden: 8, filters: 4}
  - inverted: {hidden: 24, filters: 8, stride: 2}
  - inverted_residual: {hidden: 32, filters: 8, repeat: 2}
  - inverted: {hidden: 32, filters: 8, stride: 2}
  - inverted_residual: {hidden: 48, filters: 8, repeat: 2}
  - inverted: {hidden: 48, filters: 16}
  - inverted_residual: {hidden: 96, filters: 16, repeat: 4}
  - inverted: {hidden: 96, filters: 24, stride: 2}
  - inverted_residual: {hidden: 136, filters: 24, repeat: 4, name: c4}
  - inverted: {hidden: 136, filters: 48, stride: 2}
  - inverted_residual: {hidden: 224, filters: 48, repeat: 5}
  - pyramid
  - unit: {filters: 96, name: p5}
  - head: {filters: 96}
  - upsample: {from: p5}
  - concat: c4
  - head: {filters: 120}

solver: {optimizer: sgd, lr: 0.001, momentum: 0.9, weight_decay: 0.0005}
