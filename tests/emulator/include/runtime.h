// What the emulator's runtime library offers to kernels. No standard header: every variant compiles this.
#pragma once

#define EMULATOR_PUBLIC __attribute__((visibility("default")))

namespace emulator {

struct Index { unsigned x, y, z; };
enum class Format { f16, bf16 };

constexpr int exchange_bytes = 16;

#pragma GCC visibility push(default)

extern Index thread_index, block_index, block_size, grid_size;
extern char* shared_start;

// Ends the launch with an EmulatorError.
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

// Fail unless the range is aligned to its length and lies wholly in shared memory, or in one tensor.
void check_shared(const char* what, const void* start, int bytes);
void check_global(const char* what, const void* start, int bytes);
void check_atomic(const void* start, int bytes);

// Returns how many threads voted yes.
int block_barrier(bool vote);
void warp_barrier();

// Every lane hands in up to `exchange_bytes` and gets all 32 values, that far apart, until its next warp-wide
// operation. Lanes that have exited give NaN.
const char* exchange(const void* mine, int bytes);

void mma_k16(Format format, float* sums, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1);
void load_matrices(unsigned* to, const void* row, int count, bool transpose);

void start_copy(void* target, const void* source, int bytes, int read);
void commit_copies();
void await_copies(int pending);

unsigned short narrow(Format format, float value);
float widen_f16(unsigned short bits);

#pragma GCC visibility pop

}  // namespace emulator
