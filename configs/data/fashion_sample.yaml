# 5,000 training and 1,000 validation images of Fashion-MNIST, bundled with the package.
defaults:
  - fashion_mnist
  - _self_

name: fashion_sample
