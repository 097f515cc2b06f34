// The first kernel of the backward pass. With g the gradient of the normalised sum, it records each split's sum of g,
// and for each branch that of g * (input - mean). See tiles.cuh.
//
// Setting: WRITES. With fixed statistics the inputs' gradients need no sums, so this kernel writes them too.

#include "epilogue.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    norm_gradient_sums(EACH(const Input* __restrict__ input), const Output* __restrict__ residual,
                       const Output* __restrict__ keep, const Parameter* layer_scale, EACH(const Parameter* weight),
                       EACH(const Parameter* bias), const float* __restrict__ saved,
                       const Output* __restrict__ grad_output, float* __restrict__ records,
                       EACH(Input* __restrict__ grad_input), Output* __restrict__ grad_residual, const Shape shape) {
  const Place place(shape);
  const Maps maps = {{EACH(input)}, residual, keep, grad_output};
  Input* const grad_inputs[] = {EACH(grad_input)};
  Affine affine;
  const auto prepare = [&] {
    if (place.has_channel() && shape.source == TABLE) {
      apply_table(place, saved);
    } else if (place.has_channel()) {
      Channel channel;
      channel.read(place, {layer_scale, {EACH(weight)}, {EACH(bias)}}, saved);
      channel.apply(place);
    }
    affine.start(place);
  };
  float own[1 + BRANCHES][COLUMNS] = {}, sums[1 + BRANCHES];
  const auto read = [&](int index) { return maps.read<true>(place, index); };
  place.for_tiles<false>(read, prepare, [&](int index, const Operands& tile) {
    Values g;
    affine.gradients(g, tile, place, index, WRITES ? grad_residual : nullptr);
    FOR_VALUES(c, p) own[0][c] += g[c][p];
#pragma unroll
    for (int b = 0; b < BRANCHES; b++) {
      const Columns mean = affine[of_branch(b, MEAN)];
      FOR_VALUES(c, p) own[1 + b][c] += g[c][p] * (tile.input[b](c, p) - mean.at[c]);
      if (!WRITES || !grad_inputs[b]) continue;
      const Columns scale = affine[of_branch(b, SCALE)];
      Values values;
      FOR_VALUES(c, p) values[c][p] = scale.at[c] * g[c][p];
      InputTile::write(place, grad_inputs[b], index, values);
    }
  });
  sum_over_slots(place, own, sums);
  if (!place.has_channel()) return;
#pragma unroll
  for (int i = 0; i <= BRANCHES; i++)
    records[(i64(place.record) * (1 + BRANCHES) + i) * shape.channels + place.channel] = sums[i];
}
