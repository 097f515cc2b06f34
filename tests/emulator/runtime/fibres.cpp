// Runs a block's threads as fibres, which switch at barriers and warp-wide operations.
// A warp runs as far as it can before the next one starts, and so does a lane, which exposes missing barriers.

#include <sys/mman.h>

#include "context.h"
#include "launch.h"

namespace emulator {

Index thread_index, block_index, block_size, grid_size;

namespace {

constexpr size_t stack_bytes = 512 << 10, stack_gap = 64 << 10;

struct Warp {
  uint32_t live, runnable, joined;  // sets of lanes
  const WarpOperation* operation;   // what the joined lanes wait in
};

Context host, fibres[max_threads];
Warp warps[max_threads / 32];
int warp_count, live_threads;
int barrier_arrivals, barrier_votes, barrier_result;
void* const* arguments;

char* stack_of(int thread) {
  static char* stacks[max_threads];
  if (!stacks[thread]) {
    void* start = mmap(nullptr, stack_gap + stack_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) fail("no memory for a fibre's stack");
    stacks[thread] = static_cast<char*>(start) + stack_gap;
    mprotect(stacks[thread], stack_bytes, PROT_READ | PROT_WRITE);
  }
  return stacks[thread];
}

inline void run_next_lane(Context& current, int warp) {
  const uint32_t lanes = warps[warp].runnable;
  thread_index.x = 32 * warp + (request.reverse ? 31 - __builtin_clz(lanes) : __builtin_ctz(lanes));
  if (&fibres[thread_index.x] != &current) current.switch_to(fibres[thread_index.x]);
}

void run_next_warp(Context& current) {
  for (int i = 0; i < warp_count; i++) {
    const int warp = request.reverse ? warp_count - 1 - i : i;
    if (warps[warp].runnable) return run_next_lane(current, warp);
  }
  current.switch_to(host);
}

void finish_operation(int index) {
  Warp& warp = warps[index];
  if (warp.operation->needs_every_lane && warp.live != ~0u) {
    fail("%s needs all 32 lanes, but only lanes 0x%08x are running", warp.operation->name, warp.live);
  }
  if (warp.operation->finish) warp.operation->finish(index, warp.live);
  warp.runnable = warp.live;
  warp.joined = 0;
}

// Stops the running thread until an operation or barrier that it waits in is complete.
inline void suspend() {
  const unsigned thread = thread_index.x;
  Warp& warp = warps[thread / 32];
  warp.runnable &= ~(1u << thread % 32);
  if (warp.joined == warp.live && warp.live) finish_operation(thread / 32);
  if (warp.runnable) return run_next_lane(fibres[thread], thread / 32);

  if (barrier_arrivals == live_threads) {
    barrier_result = barrier_votes;
    barrier_arrivals = barrier_votes = 0;
    for (int i = 0; i < warp_count; i++) warps[i].runnable = warps[i].live;
  }
  run_next_warp(fibres[thread]);
}

void run_thread() {
  request.kernel(arguments, request.sizes);
  warps[thread_index.x / 32].live &= ~(1u << thread_index.x % 32);
  live_threads--;
  suspend();
}

}  // namespace

void join_warp(const WarpOperation& operation) {
  Warp& warp = warps[thread_index.x / 32];
  if (warp.joined && warp.operation != &operation) {
    fail("deadlock: reached %s while lanes 0x%08x wait in %s", operation.name, warp.joined, warp.operation->name);
  }
  warp.operation = &operation;
  warp.joined |= 1u << thread_index.x % 32;
  suspend();
}

void warp_barrier() {
  static constexpr WarpOperation barrier{"__syncwarp", false, nullptr};
  join_warp(barrier);
}

int block_barrier(bool vote) {
  barrier_arrivals++;
  barrier_votes += vote;
  suspend();
  return barrier_result;
}

void run_block(void* const* tensors) {
  arguments = tensors;
  live_threads = request.threads;
  warp_count = (request.threads + 31) / 32;
  barrier_arrivals = barrier_votes = 0;
  for (int i = 0; i < warp_count; i++) {
    const int lanes = request.threads - 32 * i;
    const uint32_t live = lanes < 32 ? (1u << lanes) - 1 : ~0u;
    warps[i] = {live, live, 0, nullptr};
  }
  for (int thread = 0; thread < request.threads; thread++) {
    // Staggered, or the tops of all stacks would compete for the same cache sets.
    fibres[thread].prepare(stack_of(thread), stack_bytes - thread % 32 * 384, run_thread);
  }

  inside_block = true;
  run_next_warp(host);
  for (int i = 0; i < warp_count; i++) {
    if (!warps[i].joined) continue;
    thread_index.x = 32 * i + __builtin_ctz(warps[i].joined);
    fail("deadlock: lanes 0x%08x wait in %s and the rest of their warp in __syncthreads", warps[i].joined,
         warps[i].operation->name);
  }
  inside_block = false;
}

}  // namespace emulator
