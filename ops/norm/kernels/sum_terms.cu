// The gradients of a weight and a bias: each is the sum of its terms (count, 2, channels), in a fixed order.
//
// A block owns 8 channels of one of the two, and its threads take turns through the terms.
// Setting: PARAMETER.

#include <arithmetic.cuh>

constexpr int WIDTH = 8, THREADS = 256;

struct Shape {
  int count, channels;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    sum_terms(const float* __restrict__ terms, PARAMETER* grad_weight, PARAMETER* grad_bias, const Shape shape) {
  PARAMETER* const gradient = blockIdx.y ? grad_bias : grad_weight;
  if (!gradient) return;
  const int channel = blockIdx.x * WIDTH + threadIdx.x % WIDTH;
  float sum = 0;
#pragma unroll 8
  for (int term = threadIdx.x / WIDTH; term < shape.count && channel < shape.channels; term += THREADS / WIDTH)
    sum += terms[(2LL * term + blockIdx.y) * shape.channels + channel];
  float* const sums = reinterpret_cast<float*>(shared_memory());
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= WIDTH || channel >= shape.channels) return;
#pragma unroll
  for (int other = WIDTH; other < THREADS; other += WIDTH) sum += sums[threadIdx.x + other];
  gradient[channel] = narrow<PARAMETER>(sum);
}
