// The formula of tiles.cuh for one tile. Forward and backward share it, so they agree on which sums are positive.
//
// Settings: those of tiles.cuh, ACTIVATION, and RESIDUAL (whether it is read).
#pragma once

#include "tiles.cuh"
#include "activation.cuh"

// An input's gradient is SCALE * g - OFFSET - SLOPE * (input - MEAN), with g the gradient of the normalised sum.
enum Coefficient { MEAN = 1, SCALE, OFFSET, SLOPE };
constexpr int SHIFT = 0;
__device__ __forceinline__ constexpr int of_branch(int b, Coefficient which) { return 4 * b + which; }

// In shared memory, for the thread's channel.
__device__ __forceinline__ float& coefficient(const Place& place, int index) {
  return reinterpret_cast<float*>(shared_memory())[index * place.shape.width.value + place.offset];
}

__device__ __forceinline__ float value_or(const Parameter* values, int channel, float otherwise) {
  return values ? widen(values[channel]) : otherwise;
}

struct Parameters {
  const Parameter *layer_scale, *weight[BRANCHES], *bias[BRANCHES];
};

// What a thread that `has_channel` knows of it. Kernels read it before the records, so that both arrive together.
struct Channel {
  float gain, weight[BRANCHES], bias[BRANCHES], mean[BRANCHES], inverse_deviation[BRANCHES];

  __device__ __forceinline__ void read(const Place& place, const Parameters& parameters) {
    gain = value_or(parameters.layer_scale, place.channel, 1);
#pragma unroll
    for (int b = 0; b < BRANCHES; b++) {
      weight[b] = value_or(parameters.weight[b], place.channel, 1);
      bias[b] = value_or(parameters.bias[b], place.channel, 0);
    }
  }

  __device__ __forceinline__ void read(const Place& place, const Parameters& parameters, const float* saved) {
    read(place, parameters);
#pragma unroll
    for (int b = 0; b < BRANCHES; b++) {
      mean[b] = saved[statistic_at(place.shape, 0, 2 * b) + place.channel];
      inverse_deviation[b] = saved[statistic_at(place.shape, 0, 2 * b + 1) + place.channel];
    }
  }

  // Sets the forward coefficients.
  __device__ __forceinline__ void apply(const Place& place) const {
    float shift = 0;
#pragma unroll
    for (int b = 0; b < BRANCHES; b++) {
      coefficient(place, of_branch(b, MEAN)) = mean[b];
      coefficient(place, of_branch(b, SCALE)) = gain * weight[b] * inverse_deviation[b];
      shift += bias[b];
    }
    coefficient(place, SHIFT) = gain * shift;
  }
};

// A table has these rows for each sample: mean, scale, shift, and one for the kernel that made it.
__device__ __forceinline__ void apply_table(const Place& place, const float* table) {
  const i64 channels = place.shape.channels;
  table += 4 * channels * place.segment + place.channel;
  const float mean = table[0], scale = table[channels], shift = table[2 * channels];
  coefficient(place, MEAN) = mean;
  coefficient(place, SCALE) = scale;
  coefficient(place, SHIFT) = shift;
}

struct Operands {
  InputTile input[BRANCHES];
  OutputTile residual, grad_output;
  float keep;
};

struct Maps {
  const Input* input[BRANCHES];
  const Output *residual, *keep, *grad_output;

  template <bool GRADIENT>
  __device__ __forceinline__ Operands read(const Place& place, int tile) const {
    Operands operands;
#pragma unroll
    for (int b = 0; b < BRANCHES; b++) operands.input[b].read(place, input[b], tile);
    if constexpr (RESIDUAL) operands.residual.read(place, residual, tile);
    if constexpr (GRADIENT) operands.grad_output.read(place, grad_output, tile);
    operands.keep = place.keep_of(keep, tile);
    return operands;
  }
};

struct Columns {
  float at[COLUMNS];
};

// The coefficients of a thread's columns. Those of many branches stay in shared memory, to spare registers.
struct Affine {
  static constexpr bool IN_REGISTERS = BRANCHES * COLUMNS <= 8;
  Columns held[IN_REGISTERS ? COEFFICIENTS : 1];
  u32 address, pitch;

  __device__ __forceinline__ void start(const Place& place) {
    __syncthreads();
    address = shared_address(shared_memory()) + 4 * COLUMNS * place.lane, pitch = 4 * place.shape.width.value;
    if constexpr (IN_REGISTERS) {
#pragma unroll
      for (int index = 0; index < COEFFICIENTS; index++) held[index] = fetch(address, index);
    }
  }

  __device__ __forceinline__ Columns fetch(u32 from, int index) const {
    constexpr int PIECE = COLUMNS < 4 ? COLUMNS : 4;
    Columns columns;
#pragma unroll
    for (int c = 0; c < COLUMNS; c += PIECE) {
      const auto piece = load<Vector<float, PIECE>>(shared_pointer(from + index * pitch + 4 * c));
#pragma unroll
      for (int i = 0; i < PIECE; i++) columns.at[c + i] = piece.at[i];
    }
    return columns;
  }

  __device__ __forceinline__ Columns operator[](int index) const {
    if constexpr (IN_REGISTERS) return held[index];
    else return fetch(kept(address), index);
  }

  __device__ __forceinline__ void sums(Values& sums, const Operands& tile) const {
    const Columns shift = (*this)[SHIFT];
    FOR_VALUES(c, p) sums[c][p] = shift.at[c];
#pragma unroll
    for (int b = 0; b < BRANCHES; b++) {
      const Columns mean = (*this)[of_branch(b, MEAN)], scale = (*this)[of_branch(b, SCALE)];
      FOR_VALUES(c, p) sums[c][p] = fmaf(tile.input[b](c, p) - mean.at[c], scale.at[c], sums[c][p]);
    }
    FOR_VALUES(c, p) sums[c][p] = RESIDUAL ? fmaf(tile.keep, sums[c][p], tile.residual(c, p)) : tile.keep * sums[c][p];
  }

  // Gives g, and writes the residual's gradient if there is a place for it.
  __device__ __forceinline__ void gradients(Values& g, const Operands& tile, const Place& place, int index,
                                            Output* grad_residual) const {
    Values of_sums = {};
    if constexpr (ACTIVATION != NONE) sums(of_sums, tile);
    FOR_VALUES(c, p) g[c][p] = gradient_of_sum(of_sums[c][p], tile.grad_output(c, p));
    if (RESIDUAL && grad_residual) OutputTile::write(place, grad_residual, index, g);
    FOR_VALUES(c, p) g[c][p] *= tile.keep;
  }
};
