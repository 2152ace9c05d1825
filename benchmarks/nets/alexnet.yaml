# AlexNet as SINGA's example has it at commit 6e815db3: no groups, and pooling before LRN.
inputs: {data: [32, 3, 227, 227], label: [32]}
layers:
  - conv: {filters: 96, kernel: 11, stride: 4, pad: 0}
  - relu
  - max_pool: {kernel: 3, stride: 2}
  - lrn
  - conv: {filters: 256, kernel: 5}
  - relu
  - max_pool: {kernel: 3, stride: 2}
  - lrn
  - conv: 384
  - relu
  - conv: 384
  - relu
  - conv: 256
  - relu
  - max_pool: {kernel: 3, stride: 2}
  - dense: 4096
  - relu
  - dropout
  - dense: 4096
  - relu
  - dropout
  - dense: 1000
  - cross_entropy
solver: {optimizer: sgd, lr: 0.001, momentum: 0.9, weight_decay: 0.0005}
