# LeNet as Caffe's MNIST example has it.
inputs: {data: [64, 1, 28, 28], label: [64]}
layers:
  - conv: {filters: 20, kernel: 5, pad: 0}
  - max_pool
  - conv: {filters: 50, kernel: 5, pad: 0}
  - max_pool
  - dense: 500
  - relu
  - dense: 10
  - cross_entropy
solver: {optimizer: sgd, lr: 0.001, momentum: 0.9, weight_decay: 0.0005}
