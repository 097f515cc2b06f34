// Kernels work on copies of their tensors. Each copy, and shared memory, lies between guard bytes and, beyond those,
// inaccessible pages. One end comes as close to those pages as its alignment allows.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <vector>

#include "launch.h"

namespace emulator {

char* shared_start;

namespace {

constexpr size_t moat_bytes = size_t(1) << 28;
constexpr size_t tensor_alignment = 16, shared_alignment = 128;
constexpr int shared_owner = -1;

// Reads as NaN in every float type, but differs from poison, so that a stray write of poison shows too.
char guard_byte(const char* address) { return uintptr_t(address) % 2 ? 0x7f : 0xfd; }

struct Region {
  int owner;  // the index of a tensor in it, or shared_owner
  Span original, copy, pages;
};

std::vector<Region> regions;
std::vector<void*> pointers;

bool contains(Span span, const void* start, size_t bytes) {
  const size_t offset = uintptr_t(start) - uintptr_t(span.start);
  return offset <= span.bytes && bytes <= span.bytes - offset;
}

Span with_moat(Span pages) { return {pages.start - moat_bytes, pages.bytes + 2 * moat_bytes}; }

template <class Visitor>
void for_each_guard(const Region& region, Visitor visit) {
  for (char* at = region.pages.start; at < region.copy.start; at++) visit(at);
  for (char* at = region.copy.start + region.copy.bytes; at < region.pages.start + region.pages.bytes; at++) visit(at);
}

Span map_region(int owner, Span original, size_t alignment) {
  const size_t page = sysconf(_SC_PAGESIZE), misalignment = uintptr_t(original.start) % alignment;
  const size_t needed = misalignment + original.bytes, bytes = (needed + page - 1) / page * page;
  void* mapping = mmap(nullptr, bytes + 2 * moat_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) fail("no address space for a guarded buffer");
  char* pages = static_cast<char*>(mapping) + moat_bytes;
  const size_t slack = request.reverse ? 0 : (bytes - needed) / alignment * alignment;
  regions.push_back({owner, original, {pages + slack + misalignment, original.bytes}, {pages, bytes}});
  if (bytes && mprotect(pages, bytes, PROT_READ | PROT_WRITE)) fail("no memory for a guarded buffer");
  for_each_guard(regions.back(), [](char* at) { *at = guard_byte(at); });
  return regions.back().copy;
}

void check_aligned(const char* what, const void* start, int bytes) {
  if (uintptr_t(start) & (bytes - 1)) fail("misaligned %s of %d bytes at %s", what, bytes, describe_address(start));
}

bool in_shared(const void* start, int bytes) {
  return contains({shared_start, size_t(request.shared_bytes)}, start, bytes);
}

}  // namespace

void* const* map_memory() {
  shared_start = map_region(shared_owner, {nullptr, size_t(request.shared_bytes)}, shared_alignment).start;

  const Span* tensors = request.tensors;
  std::vector<int> by_address;
  for (int i = 0; i < request.tensor_count; i++) {
    if (tensors[i].start) by_address.push_back(i);
  }
  std::stable_sort(by_address.begin(), by_address.end(),
                   [=](int a, int b) { return tensors[a].start < tensors[b].start; });

  // Tensors that overlap share one copy, so they still alias.
  pointers.assign(request.tensor_count, nullptr);
  for (auto first = by_address.begin(), last = first; first != by_address.end();) {
    char *start = tensors[*first].start, *end = start + 1;
    for (; last != by_address.end() && tensors[*last].start < end; last++) {
      end = std::max(end, tensors[*last].start + tensors[*last].bytes);
    }
    const Span copy = map_region(*first, {start, size_t(end - start)}, tensor_alignment);
    memcpy(copy.start, start, copy.bytes);
    for (; first != last; first++) pointers[*first] = copy.start + (tensors[*first].start - start);
  }
  return pointers.data();
}

void check_guards() {
  for (const Region& region : regions) {
    for_each_guard(region, [](char* at) {
      if (*at != guard_byte(at)) fail("out-of-bounds write at %s", describe_address(at));
    });
  }
}

void copy_results_back() {
  for (const Region& region : regions) {
    if (region.owner != shared_owner) memcpy(region.original.start, region.copy.start, region.copy.bytes);
  }
}

void unmap_memory() {
  for (const Region& region : regions) munmap(with_moat(region.pages).start, with_moat(region.pages).bytes);
  regions.clear();
}

const char* describe_address(const void* address) {
  static char text[128];
  snprintf(text, sizeof text, "address 0x%zx, in no buffer", size_t(address));
  for (const Region& region : regions) {
    if (!contains(with_moat(region.pages), address, 1)) continue;
    const ptrdiff_t offset = static_cast<const char*>(address) - region.copy.start;
    const size_t size = region.copy.bytes;
    if (region.owner == shared_owner) snprintf(text, sizeof text, "byte %td of shared memory (%zu bytes)", offset, size);
    else snprintf(text, sizeof text, "byte %td of tensor %d (%zu bytes)", offset, region.owner, size);
  }
  return text;
}

void check_shared(const char* what, const void* start, int bytes) {
  if (!in_shared(start, bytes)) fail("out-of-bounds %s at %s: not in shared memory", what, describe_address(start));
  check_aligned(what, start, bytes);
}

void check_global(const char* what, const void* start, int bytes) {
  check_aligned(what, start, bytes);
  for (const Region& region : regions) {
    if (region.owner != shared_owner && contains(region.copy, start, bytes)) return;
  }
  fail("out-of-bounds %s of %d bytes at %s", what, bytes, describe_address(start));
}

void check_atomic(const void* start, int bytes) {
  (in_shared(start, bytes) ? check_shared : check_global)("atomic", start, bytes);
}

}  // namespace emulator
