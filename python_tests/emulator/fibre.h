// A fibre: a separate stack and a context switch. On x86-64 the switch is written by hand, since
// ucontext makes a system call each time.
#pragma once

#include <sanitizer/asan_interface.h>

#include <cstdint>
#include <memory>

#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace emulator {

#ifdef __x86_64__
// Pushes the callee-saved registers, swaps stack pointers, and pops the other fibre's.
extern "C" void hk_switch_stack(void** save, void* resume);
asm(R"(
  .pushsection .text
  .type hk_switch_stack, @function
hk_switch_stack:
  .irp register, rbp, rbx, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbx, rbp
  pop %\register
  .endr
  ret
  .popsection
)");
#endif

class Fibre {
 public:
  // Makes the next switch to this fibre call `entry`, which must never return.
  void start(void (*entry)()) {
    if (!stack_) stack_.reset(new void*[words]);
    // A fibre is abandoned in the middle of its calls, whose guard zones would stay behind.
    ASAN_UNPOISON_MEMORY_REGION(stack_.get(), words * sizeof(void*));
#ifdef __x86_64__
    // Six registers, the entry point, and a slot that leaves the stack aligned as after a call.
    stack_pointer_ = &stack_[words - 8];
    stack_[words - 2] = reinterpret_cast<void*>(entry);
    stack_[words - 1] = nullptr;
#else
    getcontext(&context_);
    context_.uc_stack = {.ss_sp = stack_.get(), .ss_size = words * sizeof(void*)};
    makecontext(&context_, entry, 0);
#endif
  }

  void switch_to(Fibre& next) {
#ifdef __x86_64__
    hk_switch_stack(&stack_pointer_, next.stack_pointer_);
#else
    swapcontext(&context_, &next.context_);
#endif
  }

  const void* get_stack() const { return stack_.get(); }
  size_t get_stack_size() const { return words * sizeof(void*); }

 private:
  static constexpr size_t words = 16384 + 8;  // not a power of two, or all stacks share cache sets
  std::unique_ptr<void*[]> stack_;
#ifdef __x86_64__
  void* stack_pointer_ = nullptr;
#else
  ucontext_t context_;
#endif
};

}  // namespace emulator
