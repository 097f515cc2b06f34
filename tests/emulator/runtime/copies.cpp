// cp.async. The target is poison from the start of a copy until the thread that started it awaits its group.

#include <vector>

#include "launch.h"

namespace emulator {
namespace {

struct Copy {
  char* target;
  int bytes, group;
  char data[16];
};

struct CopyQueue {
  std::vector<Copy> copies;
  int open_group;
};

CopyQueue queues[max_threads];

void land(const Copy& copy) {
  static constexpr uint64_t untouched[2] = {~0ull, ~0ull};
  // Two threads may copy the same data to one place.
  if (memcmp(copy.target, untouched, copy.bytes) && memcmp(copy.target, copy.data, copy.bytes)) {
    fail("race: %s was written while a copy to it was in flight", describe_address(copy.target));
  }
  memcpy(copy.target, copy.data, copy.bytes);
}

}  // namespace

void start_copy(void* target, const void* source, int bytes, int read) {
  check_shared("copy target", target, bytes);
  CopyQueue& queue = queues[thread_index.x];
  Copy copy{static_cast<char*>(target), bytes, queue.open_group, {}};
  if (read) {
    check_global("copy source", source, read == bytes ? bytes : 1);
    check_global("copy source", static_cast<const char*>(source) + read - 1, 1);
    memcpy(copy.data, source, read);
  }
  if (uintptr_t(source) % bytes) {
    // The PTX manual makes no exception for a source that is not read.
    fail("misaligned copy source of %d bytes at %s, though it is not all read", bytes, describe_address(source));
  }
  memset(target, poison, bytes);
  queue.copies.push_back(copy);
}

void commit_copies() { queues[thread_index.x].open_group++; }

void await_copies(int pending) {
  CopyQueue& queue = queues[thread_index.x];
  auto copy = queue.copies.begin();
  for (; copy != queue.copies.end() && copy->group < queue.open_group - pending; copy++) land(*copy);
  queue.copies.erase(queue.copies.begin(), copy);
}

void forget_copies() {
  for (int thread = 0; thread < request.threads; thread++) {
    queues[thread].copies.clear();
    queues[thread].open_group = 0;
  }
}

}  // namespace emulator
