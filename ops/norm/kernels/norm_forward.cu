// The second kernel of the forward pass: merges the records, moves the running statistics, and writes the output.
// Records from other RANKS hold inverse deviations, as PyTorch's SyncBatchNorm sends them. See tiles.cuh.

#include "epilogue.cuh"
#include "moments.cuh"

struct Running {
  Parameter *mean[BRANCHES], *variance[BRANCHES];
  const i64* batches[BRANCHES];
};

struct Record {
  Moments of[BRANCHES];
  float count;
};

// Gives the count, and to threads that have a channel its moments.
__device__ __forceinline__ float merge(const Place& place, const float* records, Moments (&moments)[BRANCHES]) {
  const Shape& shape = place.shape;
  float sums[MOST_SUMS] = {}, pivots[BRANCHES] = {};
  if (place.has_part()) {
#pragma unroll
    for (int b = 0; b < BRANCHES; b++) pivots[b] = records[statistic_at(shape, 0, 2 * b) + place.channel];
    const auto read = [&](int index) {
      Record record;
      record.count = records[statistic_at(shape, index, 2 * BRANCHES)];
#pragma unroll
      for (int b = 0; b < BRANCHES; b++) {
        record.of[b] = {records[statistic_at(shape, index, 2 * b) + place.channel],
                        records[statistic_at(shape, index, 2 * b + 1) + place.channel]};
      }
      return record;
    };
    constexpr int IN_FLIGHT = BRANCHES > 2 || (PLANAR_INPUT && PLANAR_OUTPUT) ? 1 : 4 / BRANCHES;
    for_reads<IN_FLIGHT>(place.part, shape.records, shape.parts, read, [&](int, Record record) {
      sums[2 * BRANCHES] += record.count;
      float& squares = record.of[0].squares;
      if (BRANCHES == 1 && shape.source == RANKS)
        squares = record.count ? record.count * (reciprocal(squares * squares) - shape.eps) : 0;
#pragma unroll
      for (int b = 0; b < BRANCHES; b++) include(sums[2 * b], sums[2 * b + 1], pivots[b], record.count, record.of[b]);
    });
  }
  sum_over_parts(place, sums);
#pragma unroll
  for (int b = 0; b < BRANCHES; b++) moments[b] = centred(sums[2 * b], sums[2 * b + 1], pivots[b], sums[2 * BRANCHES]);
  return sums[2 * BRANCHES];
}

__device__ __forceinline__ void set_coefficients(const Place& place, const Parameters& parameters,
                                                 const Running& running, const float* records, float* saved) {
  const Shape& shape = place.shape;
  const int channel = place.channel;
  const bool from_batch = shape.source != RUNNING;
  Channel own;
  float running_mean[BRANCHES], running_variance[BRANCHES];
  if (place.has_channel()) {
    own.read(place, parameters);
    const bool reads = !from_batch || place.opens_segment;
#pragma unroll
    for (int b = 0; b < BRANCHES; b++) {
      running_mean[b] = value_or(reads ? running.mean[b] : nullptr, channel, 0);
      running_variance[b] = value_or(reads ? running.variance[b] : nullptr, channel, 1);
    }
  }
  Moments moments[BRANCHES];
  const float count = from_batch ? merge(place, records, moments) : 1;
  if (!place.has_channel()) return;

#pragma unroll
  for (int b = 0; b < BRANCHES; b++) {
    own.mean[b] = from_batch ? moments[b].mean : running_mean[b];
    own.inverse_deviation[b] = 1 / sqrtf((from_batch ? moments[b].squares / count : running_variance[b]) + shape.eps);
  }
  own.apply(place);
  if (!place.opens_segment || !saved) return;
#pragma unroll
  for (int b = 0; b < BRANCHES; b++) {
    saved[statistic_at(shape, 0, 2 * b) + channel] = own.mean[b];
    saved[statistic_at(shape, 0, 2 * b + 1) + channel] = own.inverse_deviation[b];
    if (!from_batch || !running.mean[b]) continue;
    const float momentum = shape.momentum < 0 ? reciprocal(*running.batches[b]) : shape.momentum;
    const auto moved = [&](float old, float value) {
      return narrow<Parameter>((1 - momentum) * old + momentum * value);
    };
    running.mean[b][channel] = moved(running_mean[b], own.mean[b]);
    running.variance[b][channel] = moved(running_variance[b], moments[b].squares / (count - 1));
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
