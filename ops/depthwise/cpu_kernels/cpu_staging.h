// Moves boxes of pixels between a tensor of either layout and the staged form, [plane][row][column] of `Lanes`, in
// which each lane is a channel.
#pragma once

#include <lanes.h>

#include "cpu_axis.h"

// Whole rows of some planes.
struct Box {
  Range planes, rows;
  i64 row_count() const { return planes.count * rows.count; }
};

// Distances are in elements. Within a plane, pixels are evenly spaced.
struct Tensor {
  Element* data;
  i64 width, pixel_step, plane_step, sample_step, channel_step;
};

// Where each lane's channel starts. Lanes past `count` repeat the last channel and are never stored.
struct Channels {
  i64 offsets[LANES];
  int count;
  bool adjacent;

  template <class ChannelOfLane>
  Channels(const Tensor& tensor, i64 lanes, const ChannelOfLane& channel) : count(int(lanes)), adjacent(true) {
    for (int lane = 0; lane < LANES; ++lane) {
      offsets[lane] = channel(least(lane, lanes - 1)) * tensor.channel_step;
      adjacent &= offsets[lane] == offsets[0] + lane;
    }
  }
};

// When a run is no multiple of LANES, its last square overlaps the one before.
inline void load_run(Lanes* staged, const Element* run, i64 pixels, i64 pixel_step, const Channels& channels) {
  if (channels.adjacent) {
    run += channels.offsets[0];
    for (i64 pixel = 0; pixel < pixels; ++pixel) staged[pixel] = load_lanes(run + pixel * pixel_step);
  } else if (pixel_step == 1 && pixels >= LANES) {
    for (i64 next = 0; next < pixels; next += LANES) {
      const i64 pixel = least(next, pixels - LANES);
      Lanes square[LANES];
      UNROLL for (int i = 0; i < LANES; ++i) square[i] = load_lanes(run + channels.offsets[i] + pixel);
      transpose(square);
      UNROLL for (int i = 0; i < LANES; ++i) staged[pixel + i] = square[i];
    }
  } else {
    for (i64 pixel = 0; pixel < pixels; ++pixel, run += pixel_step) {
      Element elements[LANES];
      UNROLL for (int lane = 0; lane < LANES; ++lane) elements[lane] = run[channels.offsets[lane]];
      staged[pixel] = load_lanes(elements);
    }
  }
}

inline void store_run(const Lanes* staged, Element* run, i64 pixels, i64 pixel_step, const Channels& channels) {
  const int count = channels.count;
  if (channels.adjacent) {
    run += channels.offsets[0];
    for (i64 pixel = 0; pixel < pixels; ++pixel) store_lanes(run + pixel * pixel_step, staged[pixel]);
  } else if (pixel_step == 1 && pixels >= LANES) {
    for (i64 next = 0; next < pixels; next += LANES) {
      const i64 pixel = least(next, pixels - LANES);
      Lanes square[LANES];
      UNROLL for (int i = 0; i < LANES; ++i) square[i] = staged[pixel + i];
      transpose(square);
      UNROLL for (int i = 0; i < LANES; ++i) {
        if (i < count) store_lanes(run + channels.offsets[i] + pixel, square[i]);
      }
    }
  } else {
    for (i64 pixel = 0; pixel < pixels; ++pixel, run += pixel_step) {
      Element elements[LANES];
      store_lanes(elements, staged[pixel]);
      for (int lane = 0; lane < count; ++lane) run[channels.offsets[lane]] = elements[lane];
    }
  }
}

template <auto move_run>
void move_box(Lanes* staged, const Tensor& tensor, i64 sample, const Box& box, const Channels& channels) {
  const i64 pixels = box.rows.count * tensor.width;
  Element* start = tensor.data + sample * tensor.sample_step + box.rows.first * tensor.width * tensor.pixel_step;
  for (i64 plane = 0; plane < box.planes.count; ++plane) {
    Element* run = start + (box.planes.first + plane) * tensor.plane_step;
    move_run(staged + plane * pixels, run, pixels, tensor.pixel_step, channels);
  }
}

constexpr auto load_box = move_box<load_run>;
constexpr auto store_box = move_box<store_run>;
