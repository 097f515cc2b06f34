// Runs a grid, a block at a time, and turns every fault into a report.

#include <dlfcn.h>
#include <execinfo.h>
#include <setjmp.h>
#include <signal.h>

#include <cstdarg>
#include <cstdio>
#include <iterator>

#include "launch.h"

namespace emulator {
namespace {

sigjmp_buf on_failure;
bool signalled;

void record_call_stack() {
  void* frames[64];
  const int depth = backtrace(frames, std::size(frames));
  Dl_info kernel, place;
  if (!dladdr(reinterpret_cast<void*>(request.kernel), &kernel)) return;
  size_t kept = 0;
  for (int i = 0; i < depth && kept < std::size(report.frames); i++) {
    if (!dladdr(frames[i], &place) || place.dli_fbase != kernel.dli_fbase) continue;
    // A signal gives the instruction itself. One byte before a return address is the call.
    const bool is_return_address = kept || !signalled;
    report.frames[kept++] = uintptr_t(frames[i]) - uintptr_t(kernel.dli_fbase) - is_return_address;
  }
}

void on_signal(int number, siginfo_t* info, void*) {
  signalled = true;
  if (number == SIGFPE) fail("integer division by zero");
  if (number == SIGILL) fail("trap");
  fail("out-of-bounds access at %s", describe_address(info->si_addr));
}

// Takes over the fault signals for its lifetime, on a stack of their own in case a fibre has overflowed.
class SignalTrap {
 public:
  SignalTrap() {
    static char memory[256 << 10];
    stack_t stack{};
    stack.ss_sp = memory;
    stack.ss_size = sizeof memory;
    sigaltstack(&stack, &previous_stack);
    struct sigaction action {};
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    for (size_t i = 0; i < std::size(signals); i++) sigaction(signals[i], &action, &previous[i]);
  }

  ~SignalTrap() {
    for (size_t i = 0; i < std::size(signals); i++) sigaction(signals[i], &previous[i], nullptr);
    sigaltstack(&previous_stack, nullptr);
  }

 private:
  static constexpr int signals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};
  struct sigaction previous[std::size(signals)];
  stack_t previous_stack;
};

void run_grid() {
  void* const* tensors = map_memory();
  grid_size = request.grid;
  block_size = {unsigned(request.threads), 1, 1};
  const uint64_t columns = grid_size.x, rows = grid_size.y, blocks = columns * rows * grid_size.z;
  for (uint64_t i = 0; i < blocks; i++) {
    const uint64_t block = request.reverse ? blocks - 1 - i : i;
    block_index = {unsigned(block % columns), unsigned(block / columns % rows), unsigned(block / columns / rows)};
    memset(shared_start, poison, request.shared_bytes);
    forget_copies();
    run_block(tensors);
  }
  check_guards();
  copy_results_back();
}

}  // namespace

void fail(const char* format, ...) {
  char problem[384];
  va_list values;
  va_start(values, format);
  vsnprintf(problem, sizeof problem, format, values);
  va_end(values);
  if (inside_block) {
    snprintf(report.error, sizeof report.error, "%s, in thread %u of block (%u, %u, %u)", problem, thread_index.x,
             block_index.x, block_index.y, block_index.z);
    inside_block = false;  // so that a fault while unwinding a damaged stack ends here
    record_call_stack();
  } else if (!report.error[0]) {
    strcpy(report.error, problem);
  }
  siglongjmp(on_failure, 1);
}

extern "C" EMULATOR_PUBLIC void emulator_launch(const Request* wanted, Report* outcome) {
  request = *wanted;
  report = {};
  signalled = false;
  const SignalTrap trap;
  if (!sigsetjmp(on_failure, 1)) run_grid();
  unmap_memory();
  *outcome = report;
}

}  // namespace emulator
