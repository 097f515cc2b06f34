// output = leaky_relu(input + bias + before, 0.1) + after, on channels-last maps. `before` and `after` may be null.
// A position is one pack of a pixel's channels, so `shape.width` counts the packs in a pixel.

#include "positions.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    add_and_activate(Element* __restrict__ output, const Element* __restrict__ input, const Element* __restrict__ bias,
                     const Element* __restrict__ before, const Element* __restrict__ after, const Shape shape) {
  const Position p(shape);
  if (p.index >= shape.count) return;
  const i64 at = i64(p.index) * PACK;
  const Pack own = load<Pack>(input + at);
  const Pack first = before ? load<Pack>(before + at) : Pack{}, last = after ? load<Pack>(after + at) : Pack{};
  store(output + at, rounded<Element, PACK>([&](int i) {
          const f32 sum = widen(own.get(i)) + widen(bias[p.x * PACK + i]) + widen(first.get(i));
          return (sum > 0 ? sum : 0.1f * sum) + widen(last.get(i));
        }));
}
