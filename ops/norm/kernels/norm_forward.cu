// The second kernel of the forward pass: merges the records, moves the running statistics, and writes the output.
// Records from other RANKS hold inverse deviations, as PyTorch's SyncBatchNorm sends them. See tiles.cuh.

#include "epilogue.cuh"
#include "moments.cuh"

struct Running {
  Parameter *mean[BRANCHES], *variance[BRANCHES];
  const i64* batches[BRANCHES];
};

// Gives the count, and to threads that have a channel its moments.
__device__ __forceinline__ float merge(const Place& place, const float* records, Moments (&moments)[BRANCHES]) {
  const Shape& shape = place.shape;
  float sums[MOST_SUMS] = {}, pivots[BRANCHES] = {};
  if (place.has_part()) {
#pragma unroll
    for (int b = 0; b < BRANCHES; b++) pivots[b] = records[statistic_at(shape, 0, 2 * b) + place.channel];
#pragma unroll(BRANCHES > 2 ? 1 : 4)
    for (int record = place.part; record < shape.records; record += shape.parts) {
      const float count = records[statistic_at(shape, record, 2 * BRANCHES)];
      sums[2 * BRANCHES] += count;
#pragma unroll
      for (int b = 0; b < BRANCHES; b++) {
        Moments part = {records[statistic_at(shape, record, 2 * b) + place.channel],
                        records[statistic_at(shape, record, 2 * b + 1) + place.channel]};
        if (BRANCHES == 1 && shape.source == RANKS)
          part.squares = count ? count * (reciprocal(part.squares * part.squares) - shape.eps) : 0;
        include(sums[2 * b], sums[2 * b + 1], pivots[b], count, part);
      }
    }
  }
  sum_over_parts(place, sums);
#pragma unroll
  for (int b = 0; b < BRANCHES; b++) moments[b] = centred(sums[2 * b], sums[2 * b + 1], pivots[b], sums[2 * BRANCHES]);
  return sums[2 * BRANCHES];
}

__device__ __forceinline__ void move(Parameter& running, float value, float momentum) {
  running = narrow<Parameter>((1 - momentum) * widen(running) + momentum * value);
}

__device__ __forceinline__ void set_coefficients(const Place& place, const Parameters& parameters,
                                                 const Running& running, const float* records, float* saved) {
  const Shape& shape = place.shape;
  const int channel = place.channel;
  const bool from_batch = shape.source != RUNNING;
  Moments moments[BRANCHES];
  const float count = from_batch ? merge(place, records, moments) : 1;
  if (!place.has_channel()) return;

  float mean[BRANCHES], inverse_deviation[BRANCHES];
#pragma unroll
  for (int b = 0; b < BRANCHES; b++) {
    mean[b] = from_batch ? moments[b].mean : value_or(running.mean[b], channel, 0);
    const float variance = from_batch ? moments[b].squares / count : value_or(running.variance[b], channel, 1);
    inverse_deviation[b] = 1 / sqrtf(variance + shape.eps);
  }
  parameters.apply(place, mean, inverse_deviation);
  if (!place.opens_segment || !saved) return;
#pragma unroll
  for (int b = 0; b < BRANCHES; b++) {
    saved[statistic_at(shape, 0, 2 * b) + channel] = mean[b];
    saved[statistic_at(shape, 0, 2 * b + 1) + channel] = inverse_deviation[b];
    if (!from_batch || !running.mean[b]) continue;
    const float momentum = shape.momentum < 0 ? reciprocal(*running.batches[b]) : shape.momentum;
    move(running.mean[b][channel], mean[b], momentum);
    move(running.variance[b][channel], moments[b].squares / (count - 1), momentum);
  }
  if (channel == 0) saved[statistic_at(shape, 0, 2 * BRANCHES)] = count;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    norm_forward(EACH(const Input* __restrict__ input), const Output* __restrict__ residual,
                 const Output* __restrict__ keep, const Parameter* layer_scale, EACH(const Parameter* weight),
                 EACH(const Parameter* bias), EACH(Parameter* running_mean), EACH(Parameter* running_variance),
                 EACH(const i64* batches), const float* __restrict__ records, float* __restrict__ saved,
                 Output* __restrict__ output, const Shape shape) {
  const Place place(shape);
  const Maps maps = {{EACH(input)}, residual, keep, nullptr};
  Affine affine;
  const auto prepare = [&] {
    if (shape.source != TABLE) {
      set_coefficients(place, {layer_scale, {EACH(weight)}, {EACH(bias)}},
                       {{EACH(running_mean)}, {EACH(running_variance)}, {EACH(batches)}}, records, saved);
    } else if (place.has_channel()) apply_table(place, records);
    affine.start(place);
  };
  const auto read = [&](int index) { return maps.read<false>(place, index); };
  place.for_tiles<true>(read, prepare, [&](int index, const Operands& tile) {
    Values values;
    affine.sums(values, tile);
    FOR_VALUES(c, p) values[c][p] = activated(values[c][p]);
    OutputTile::write(place, output, index, values);
  });
}
