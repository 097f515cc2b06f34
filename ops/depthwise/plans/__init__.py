"""Launch plans of the depthwise CUDA kernels: pure functions of the shapes and the GPU."""
