// Switches between stacks. swapcontext makes a system call each time, and a warp's MMA takes 32 switches.
#pragma once

#include <cstddef>

#if defined(__x86_64__) && defined(__ELF__) && !defined(EMULATOR_PORTABLE_SWITCH)

// Saves the registers that the System V ABI leaves to the callee.
extern "C" void emulator_switch_stack(void** from, void* to);
asm(R"(
  .pushsection .text
  .p2align 4
  .hidden emulator_switch_stack
  .globl emulator_switch_stack
emulator_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace emulator {

struct Context {
  void* stack_pointer;

  void prepare(char* stack, size_t bytes, void (*entry)()) {
    void** top = reinterpret_cast<void**>(stack + bytes);
    top[-1] = nullptr;  // the entry's return address, where a backtrace stops
    top[-2] = reinterpret_cast<void*>(entry);
    stack_pointer = top - 8;  // room for the six registers
  }

  void switch_to(Context& next) { emulator_switch_stack(&stack_pointer, next.stack_pointer); }
};

}  // namespace emulator

#else

#include <ucontext.h>

namespace emulator {

struct Context {
  ucontext_t state;

  void prepare(char* stack, size_t bytes, void (*entry)()) {
    getcontext(&state);
    state.uc_stack.ss_sp = stack;
    state.uc_stack.ss_size = bytes;
    state.uc_link = nullptr;
    makecontext(&state, entry, 0);
  }

  void switch_to(Context& next) { swapcontext(&state, &next.state); }
};

}  // namespace emulator

#endif
