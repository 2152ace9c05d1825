# U-Net (Ronneberger et al., 2015) at half its width, with padding and batch norm, for ten classes.
inputs: {data: [4, 3, 128, 128], label: [4, 128, 128]}

blocks:
  unit:
    - conv: {filters: $filters, bias: false}
    - batch_norm
    - relu
  up:
    - deconv: {filters: $filters, kernel: 2, stride: 2, pad: 0}
    - concat: $skip
    - unit: {filters: $filters, repeat: 2}

layers:
  - unit: {filters: 32, repeat: 2, name: down1}
  - max_pool
  - unit: {filters: 64, repeat: 2, name: down2}
  - max_pool
  - unit: {filters: 128, repeat: 2, name: down3}
  - max_pool
  - unit: {filters: 256, repeat: 2, name: down4}
  - max_pool
  - unit: {filters: 512, repeat: 2}
  - up: {filters: 256, skip: down4}
  - up: {filters: 128, skip: down3}
  - up: {filters: 64, skip: down2}
  - up: {filters: 32, skip: down1}
  - conv: {filters: 10, kernel: 1}
  - cross_entropy: {axis: 1}

solver: {optimizer: sgd, lr: 0.001, momentum: 0.9, weight_decay: 0.0005}
