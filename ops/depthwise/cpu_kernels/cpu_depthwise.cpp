// Depthwise convolution on a CPU. Per axis, with c = k / multiplier:
//
//   output[n, k, o]    = bias[k] + sum over t of weight[k, t] * input[n, c, o * stride + t * dilation - padding]
//   grad_input         = the same sum over grad_output and the mirrored weight, with the stride as a divisor
//   grad_weight[k, t]  = the same sum over the input, with grad_output as the taps
//
// Activations are contiguous or channels-last, and weights are contiguous. A task stages a box of pixels of LANES
// channels, one channel to a vector lane, so that one correlation serves every pass, layout and geometry. The batch of
// a 2-D convolution is its depth, which lets a box hold many small maps.
//
// Each entry point returns 0 if memory ran out.

#include "cpu_correlation.h"
#include "cpu_partition.h"

// Written by `_describe` in cpu.py.
struct Geometry {
  i64 batch, channels, multiplier, channels_last, batch_is_depth;
  struct {
    i64 size, out_size, kernel, stride, dilation, padding;
  } axes[3];

  Axis axis(int index) const {
    const auto& a = axes[index];
    return {a.out_size, a.kernel, a.size, a.stride, a.dilation, a.padding, 1};
  }
  i64 out_channels() const { return channels * multiplier; }
  i64 taps() const { return axes[0].kernel * axes[1].kernel * axes[2].kernel; }

  Tensor input(Element* data) const { return activations(data, channels, axes[0].size, axes[1].size, axes[2].size); }
  Tensor output(Element* data) const {
    return activations(data, out_channels(), axes[0].out_size, axes[1].out_size, axes[2].out_size);
  }
  Tensor activations(Element* data, i64 count, i64 depth, i64 height, i64 width) const {
    const i64 plane = height * width, sample = count * depth * plane;
    if (channels_last) return {data, width, count, plane * count, sample, 1};
    if (batch_is_depth) return {data, width, 1, plane * count, sample, plane};
    return {data, width, 1, plane, sample, depth * plane};
  }
};

namespace {

// LANES consecutive channels out of `total`, or the rest of them.
struct Block {
  i64 first, count;
  Block(i64 index, i64 total) : first(index * LANES), count(least(LANES, total - first)) {}

  Channels in(const Tensor& tensor) const { return spread(tensor, 1, 0); }
  Channels spread(const Tensor& tensor, i64 factor, i64 offset) const {
    return Channels(tensor, count, [&](i64 lane) { return (first + lane) * factor + offset; });
  }
  Channels repeated(const Tensor& tensor, i64 times) const {
    return Channels(tensor, count, [&](i64 lane) { return times == 1 ? first + lane : (first + lane) / times; });
  }
};

// Weights and biases, as one row of `length` pixels per channel.
Tensor parameter(Element* data, i64 length) { return {data, length, 1, 0, 0, length}; }
constexpr Box ONE_ROW{{0, 1}, {0, 1}};

void fill(Lanes* values, i64 count, Lanes value) {
  for (i64 i = 0; i < count; ++i) values[i] = value;
}

void mirror(Lanes* values, i64 count) {
  for (Lanes *low = values, *high = values + count - 1; low < high; ++low, --high) std::swap(*low, *high);
}

// The forward pass and the input gradient. In the latter, `multiplier` source channels add up to each result channel.
bool slide_weights(const Geometry& geometry, const Threads& threads, const Correlation& correlation, bool backward,
                   const Tensor& source, const Tensor& weight, const Tensor& bias, const Tensor& result) {
  const i64 channels = backward ? geometry.channels : geometry.out_channels(), blocks = divide_up(channels, LANES);
  const i64 summands = backward ? geometry.multiplier : 1, repeats = backward ? 1 : geometry.multiplier;
  const Partition boxes(correlation.depth, correlation.height, correlation.width, blocks * geometry.batch,
                        threads.count);
  const i64 per_block = geometry.batch * boxes.count();

  return correlation.allocated() && run(threads, blocks * per_block, [&](Tasks& tasks) {
    const Buffer<Lanes> taps(geometry.taps()), sources(boxes.source_pixels), results(boxes.result_pixels);
    if (!taps || !sources || !results) return false;
    for (i64 task, staged_taps = -1; tasks.take(task);) {
      const Block block(task / per_block, channels);
      const i64 sample = task % per_block / boxes.count();
      const Box box = boxes[task % boxes.count()], reach = correlation.reach(box, correlation.all_taps());

      Lanes start{};
      if (bias.data) load_box(&start, bias, 0, ONE_ROW, block.in(bias));
      fill(results, box.row_count() * result.width, start);
      for (i64 m = 0; m < summands; ++m) {
        if (staged_taps != block.first * summands + m) {
          staged_taps = block.first * summands + m;
          load_box(taps, weight, 0, ONE_ROW, block.spread(weight, summands, m));
          if (backward) mirror(taps, geometry.taps());
        }
        load_box(sources, source, sample, reach,
                 backward ? block.spread(source, summands, m) : block.repeated(source, repeats));
        correlation.add<Lanes>(results, box, taps, correlation.all_taps(), sources);
      }
      store_box(results, result, sample, box, block.in(result));
    }
    return true;
  });
}

}  // namespace

EXPORT int forward(const Geometry& geometry, const Threads& threads, Element* input, Element* weight, Element* bias,
                    Element* output) {
  const Correlation correlation(geometry.axis(0), geometry.axis(1), geometry.axis(2));
  return slide_weights(geometry, threads, correlation, false, geometry.input(input), parameter(weight, geometry.taps()),
                       parameter(bias, 1), geometry.output(output));
}

// The bias is a transposed convolution's, with one value for each channel of the result.
EXPORT int input_gradient(const Geometry& geometry, const Threads& threads, Element* grad_output, Element* weight,
                           Element* bias, Element* grad_input) {
  const Correlation correlation(geometry.axis(0).transposed(), geometry.axis(1).transposed(),
                                geometry.axis(2).transposed());
  return slide_weights(geometry, threads, correlation, true, geometry.output(grad_output),
                       parameter(weight, geometry.taps()), parameter(bias, 1), geometry.input(grad_input));
}

// With few channels, several tasks share a block's boxes. Their sums are added in a fixed order, whoever ran them.
EXPORT int weight_gradient(const Geometry& geometry, const Threads& threads, Element* input_data,
                            Element* grad_output_data, Element* grad_weight_data) {
  const i64 taps = geometry.taps(), channels = geometry.out_channels(), blocks = divide_up(channels, LANES);
  const Tensor input = geometry.input(input_data), grad_output = geometry.output(grad_output_data);
  const Tensor grad_weight = parameter(grad_weight_data, taps);
  const Correlation correlation(geometry.axis(0).swapped(), geometry.axis(1).swapped(), geometry.axis(2).swapped());
  const Partition boxes(geometry.axis(0), geometry.axis(1), geometry.axis(2), blocks * geometry.batch, threads.count);
  const i64 per_block = geometry.batch * boxes.count();
  const i64 splits = threads.count == 1 ? 1 : least(per_block, divide_up(threads.count * TASKS_PER_THREAD, blocks));
  const Buffer<Lanes> split_sums(splits > 1 ? blocks * splits * taps : 0);
  if (!correlation.allocated() || !split_sums) return false;

  const bool finished = run(threads, blocks * splits, [&](Tasks& tasks) {
    const Buffer<Lanes> inputs(boxes.source_pixels), gradients(boxes.result_pixels), own_sums(taps);
    const Buffer<Totals> totals(taps);
    if (!inputs || !gradients || !own_sums || !totals) return false;
    for (i64 task; tasks.take(task);) {
      const Block block(task / splits, channels);
      const Range own = part_of(per_block, splits, task % splits);
      memset(totals, 0, taps * sizeof(Totals));
      for (i64 index = own.first; index <= own.last(); ++index) {
        const i64 sample = index / boxes.count();
        const Box box = boxes[index % boxes.count()], reach = correlation.reach(correlation.all_results(), box);
        load_box(inputs, input, sample, reach, block.repeated(input, geometry.multiplier));
        load_box(gradients, grad_output, sample, box, block.in(grad_output));
        correlation.add<Totals>(totals, correlation.all_results(), gradients, box, inputs);
      }
      Lanes* sums = splits > 1 ? split_sums + task * taps : own_sums;
      for (i64 tap = 0; tap < taps; ++tap) sums[tap] = rounded(totals[tap]);
      if (splits == 1) store_box(sums, grad_weight, 0, ONE_ROW, block.in(grad_weight));
    }
    return true;
  });

  for (i64 index = 0; finished && splits > 1 && index < blocks; ++index) {
    Lanes* sums = split_sums + index * splits * taps;
    for (i64 tap = 0; tap < taps; ++tap) {
      Totals total{};
      for (i64 part = 0; part < splits; ++part) accumulate(total, sums[part * taps + tap]);
      sums[tap] = rounded(total);
    }
    store_box(sums, grad_weight, 0, ONE_ROW, Block(index, channels).in(grad_weight));
  }
  return finished;
}
