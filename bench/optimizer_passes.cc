// Times the scan and the update beside a plain copy on the same device, and prints JSON.
#include <algorithm>
#include <iostream>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/command_line.h"
#include "base/exit_code.h"
#include "base/status_macros.h"
#include "kernels/cpu/device.h"
#include "kernels/cuda/device.h"

namespace lockstep {
namespace {

constexpr int kRounds = 7;
constexpr int kRepeats = 5;  // In a round, to hide the latency of its wait.

absl::StatusOr<double> Seconds(Stream& stream, const std::vector<Op>& ops) {
  const absl::Time start = absl::Now();
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    for (const Op& op : ops) stream.Run(op);
  }
  RETURN_IF_ERROR(stream.Wait(start + absl::Minutes(1)));
  return absl::ToDoubleSeconds(absl::Now() - start) / kRepeats;
}

absl::StatusOr<int> Main(std::span<char*> words) {
  const Usage usage = {.command = "optimizer-passes",
                       .summary = "Times scan + update, with fp16 weights and fp32 gradients.",
                       .arguments = {"cpu|cuda", "PARAMETERS"}};
  ASSIGN_OR_RETURN(const CommandLine line, CommandLine::Parse(usage, words));
  int64_t size = 0;
  if (!absl::SimpleAtoi(line.argument(1), &size) || size < 1)
    return BadInput("PARAMETERS must be a whole number from 1");
  std::unique_ptr<Device> device = cpu::NewDevice(cpu::UsableCores());
  if (line.argument(0) != "cpu") {
    ASSIGN_OR_RETURN(device, cuda::OpenGpu(0, DType::kF16));
  }

  std::vector<Buffer> buffers;
  const auto allocate = [&](DType dtype, int64_t count) -> absl::StatusOr<Tensor> {
    ASSIGN_OR_RETURN(buffers.emplace_back(),
                     device->Allocate(count * SizeOf(dtype), Memory::kDevice));
    return Tensor(buffers.back().get(), dtype, 1, count);
  };
  ASSIGN_OR_RETURN(
      const Tensor workspace,
      allocate(DType::kByte, device->WorkspaceBytes({.widest = 1, .largest_scan = size})));
  ASSIGN_OR_RETURN(const std::unique_ptr<Stream> stream, device->NewStream(workspace));
  const op::Segment all[] = {{0, size, true}};
  op::Update update = {.segments = all,
                       .lr = 1e-4,
                       .beta1 = 0.9,
                       .beta2 = 0.95,
                       .epsilon = 1e-8,
                       .weight_decay = 0.1,
                       .count = 10};
  for (Tensor* tensor :
       {&update.gradients, &update.master, &update.m, &update.v, &update.weights}) {
    ASSIGN_OR_RETURN(*tensor,
                     allocate(tensor == &update.weights ? DType::kF16 : DType::kF32, size));
    stream->Run(op::Fill{*tensor, 0.01F});
  }
  ASSIGN_OR_RETURN(const Tensor sums, allocate(DType::kF64, 1));

  double copy = 1e9;
  double passes = 1e9;
  for (int round = 0; round < kRounds; ++round) {
    ASSIGN_OR_RETURN(const double copying,
                     Seconds(*stream, {op::Copy{update.gradients, update.m}}));
    ASSIGN_OR_RETURN(const double passing,
                     Seconds(*stream, {op::Scan{update.gradients, all, sums}, update}));
    copy = std::min(copy, copying);
    passes = std::min(passes, passing);
  }
  // A copy reads 4 bytes and writes 4. The scan reads 4, and the update reads 16 and writes 14.
  std::cout << absl::StreamFormat(R"({"copy_bytes_per_second": %g, "passes_bytes_per_second": %g})",
                                  8 * size / copy, 34 * size / passes)
            << "\n";
  return kExitDone;
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  return lockstep::Conclude(lockstep::Main(std::span(argv, argc)));
}
