// Operations that move data between lanes: shuffles and ldmatrix.

#include <algorithm>

#include "launch.h"

namespace emulator {
namespace {

// Two sets of slots, since one lane hands in its next value before the others have read the last.
struct Exchange {
  alignas(16) char handed_in[32][exchange_bytes], published[32][exchange_bytes];
  uintptr_t addresses[32];
};

Exchange exchanges[max_threads / 32];

void publish(int warp, uint32_t lanes) {
  Exchange& slots = exchanges[warp];
  memcpy(slots.published, slots.handed_in, sizeof slots.published);
  for (uint32_t gone = ~lanes; gone; gone &= gone - 1) {
    memset(slots.published[__builtin_ctz(gone)], poison, exchange_bytes);
  }
}

// A row covers 4 of the 32 banks. A matrix takes a cycle for each different row in its busiest four.
int extra_cycles(const uintptr_t* rows) {
  unsigned banks_used = 0;
  for (int i = 0; i < 8; i++) banks_used |= 1u << rows[i] / 16 % 8;
  if (banks_used == 0xff) return 0;
  int load[8] = {};
  for (int i = 0; i < 8; i++) load[rows[i] / 16 % 8] += std::find(rows, rows + i, rows[i]) == rows + i;
  return *std::max_element(load, load + 8) - 1;
}

template <int count>
void publish_rows(int warp, uint32_t lanes) {
  publish(warp, lanes);
  for (int i = 0; i < count; i++) report.bank_conflicts += extra_cycles(exchanges[warp].addresses + 8 * i);
}

}  // namespace

const char* exchange(const void* mine, int bytes) {
  static constexpr WarpOperation shuffle{"a shuffle", false, publish};
  Exchange& slots = exchanges[thread_index.x / 32];
  memcpy(slots.handed_in[thread_index.x % 32], mine, bytes);
  join_warp(shuffle);
  return slots.published[0];
}

// Of each 8x8 matrix M a lane gets M[g][2t, 2t+1], or transposed M[2t, 2t+1][g], with g = lane / 4 and t = lane % 4.
void load_matrices(unsigned* to, const void* row, int count, bool transpose) {
  static constexpr WarpOperation loads[] = {{"load_matrices<1>", true, publish_rows<1>},
                                            {"load_matrices<2>", true, publish_rows<2>},
                                            {"load_matrices<4>", true, publish_rows<4>}};
  Exchange& slots = exchanges[thread_index.x / 32];
  const int lane = thread_index.x % 32, g = lane / 4, t = lane % 4;
  if (lane < 8 * count) {
    // Read on arrival: ldmatrix does not order other lanes' writes, and a missing __syncwarp should show.
    check_shared("matrix row", row, 16);
    memcpy(slots.handed_in[lane], row, 16);
    slots.addresses[lane] = uintptr_t(row);
  }
  join_warp(loads[count / 2]);
  for (int matrix = 0; matrix < count; matrix++) {
    const auto* rows = reinterpret_cast<const uint16_t(*)[8]>(slots.published[8 * matrix]);
    if (transpose) to[matrix] = rows[2 * t][g] | unsigned(rows[2 * t + 1][g]) << 16;
    else memcpy(to + matrix, &rows[g][2 * t], 4);
  }
}

}  // namespace emulator
