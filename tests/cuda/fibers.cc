#include "tests/cuda/fibers.h"

#include <sanitizer/common_interface_defs.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <random>
#include <span>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/cuda/runtime_double.h"

// Saves the callee-saved registers of x86-64 on one stack, and restores them from another.
// swapcontext would add a system call to each of the millions of switches.
extern "C" void LockstepSwitchStacks(void** save, void* resume);
asm(R"(
  .pushsection .text
  .type LockstepSwitchStacks, @function
LockstepSwitchStacks:
  .irp name, rbx, rbp, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbp, rbx
  pop %\name
  .endr
  pop %rax
  jmp *%rax
  .popsection
)");

// These are null unless AddressSanitizer is linked in.
#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber

namespace lockstep::doubles {
namespace {

constexpr unsigned kLanes = 32;
// With a power of two, the tops of all stacks would share the same cache sets.
constexpr size_t kStackWords = 8192 + 24;

struct Context {
  void* top = nullptr;
  const void* base = nullptr;
  size_t bytes = 0;
};

struct Fiber {
  enum State : uint8_t { kRunnable, kAtShuffle, kAtBarrier, kReturned };

  std::vector<void*> stack;
  Context context;
  State state = kReturned;
  std::source_location where;
  uint64_t offered = 0;
  uint64_t taken = 0;
  int distance = 0;
};

std::array<Fiber, 1024> fibers;
Fiber* running = nullptr;
Context scheduler;
const std::function<void()>* body = nullptr;

void Switch(Context& from, const Context& to) {
  void* fake_stack = nullptr;
  if (__sanitizer_start_switch_fiber != nullptr)
    __sanitizer_start_switch_fiber(&fake_stack, to.base, to.bytes);
  LockstepSwitchStacks(&from.top, to.top);
  if (__sanitizer_finish_switch_fiber != nullptr)
    __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

void Yield(Fiber::State state, std::source_location where) {
  running->state = state;
  running->where = where;
  Switch(running->context, scheduler);
}

// A fiber serves the thread of its number in every block of every launch.
[[noreturn]] void Serve() {
  if (__sanitizer_finish_switch_fiber != nullptr)
    __sanitizer_finish_switch_fiber(nullptr, &scheduler.base, &scheduler.bytes);
  while (true) {
    (*body)();
    Yield(Fiber::kReturned, {});
  }
}

void Resume(unsigned thread) {
  running = &fibers[thread];
  if (running->stack.empty()) {
    running->stack.resize(kStackWords);
    void** end = running->stack.data() + kStackWords;
    // The return address lies above six saved registers, and is aligned as after a call.
    end[-2] = reinterpret_cast<void*>(Serve);
    running->context = {static_cast<void*>(end - 8),
                        static_cast<const void*>(running->stack.data()),
                        kStackWords * sizeof(void*)};
  }
  thread_index = {thread, 0, 0};
  Switch(scheduler, running->context);
}

std::vector<unsigned> InOrder(unsigned count) {
  static std::minstd_rand random(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector<unsigned> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  if (thread_order == ThreadOrder::kReverse) std::ranges::reverse(indices);
  if (thread_order == ThreadOrder::kShuffled) std::ranges::shuffle(indices, random);
  return indices;
}

// Makes the fibers of `team` runnable if they wait in `state`, and returns whether they did. If one
// waits there, all must, and on the same source line.
bool Release(std::span<Fiber> team, Fiber::State state) {
  const auto first = std::ranges::find(team, state, &Fiber::state);
  if (first == team.end()) return false;
  const std::source_location where = first->where;
  for (Fiber& fiber : team) {
    if (fiber.state != state || fiber.where.line() != where.line()) {
      Violation(absl::StrCat("not every thread reaches ", where.file_name(), ":", where.line()));
    }
    fiber.state = Fiber::kRunnable;
  }
  return true;
}

void RunWarp(unsigned first, const std::vector<unsigned>& lane_order) {
  const std::span<Fiber> warp(&fibers[first], kLanes);
  while (true) {
    for (const unsigned lane : lane_order) Resume(first + lane);
    if (!Release(warp, Fiber::kAtShuffle)) return;
    for (unsigned lane = 0; lane < kLanes; ++lane)
      warp[lane].taken = warp[(lane ^ warp[lane].distance) % kLanes].offered;
  }
}

}  // namespace

void RunGrid(unsigned blocks, unsigned threads, const std::function<void()>& kernel,
             unsigned spacing) {
  body = &kernel;
  for (const unsigned block : InOrder(blocks / spacing)) {
    block_index = {block * spacing + spacing / 2, 0, 0};
    const std::vector<unsigned> lane_order = InOrder(kLanes);
    do {
      for (const unsigned warp : InOrder(threads / kLanes)) RunWarp(warp * kLanes, lane_order);
    } while (Release(std::span(fibers).first(threads), Fiber::kAtBarrier));
  }
}

void Barrier(std::source_location where) { Yield(Fiber::kAtBarrier, where); }

uint64_t Shuffle(uint64_t value, int distance, std::source_location where) {
  running->offered = value;
  running->distance = distance;
  Yield(Fiber::kAtShuffle, where);
  return running->taken;
}

}  // namespace lockstep::doubles
