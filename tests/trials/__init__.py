"""The CUDA kernels and their launch plans. Only the tests marked `gpu` need a GPU."""
