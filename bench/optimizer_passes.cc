// Times the scan and the update beside a plain copy and a plain sum on the same device, and prints
// JSON.
#include <algorithm>
#include <iostream>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/command_line.h"
#include "base/exit_code.h"
#include "base/status_macros.h"
#include "bench/stopwatch.h"
#include "kernels/cpu/device.h"
#include "kernels/cuda/device.h"

namespace lockstep {
namespace {

constexpr int kRounds = 7;
constexpr int kRepeats = 5;  // In a round, to hide the latency of its wait.

absl::StatusOr<double> Seconds(Stream& stream, const std::vector<Op>& ops) {
  Stopwatch watch;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    for (const Op& op : ops) stream.Run(op);
  }
  RETURN_IF_ERROR(stream.Wait(absl::Now() + absl::Minutes(1)));
  return watch.Lap() / kRepeats;
}

absl::StatusOr<int> Main(std::span<char*> words) {
  std::string device_name, parameters, gradient_dtype;
  CommandLine line("optimizer-passes", "Times scan + update, with fp16 weights and such gradients.",
                   words);
  line.AddArgument("cpu|cuda", &device_name);
  line.AddArgument("PARAMETERS", &parameters);
  line.AddArgument("fp16|fp32", &gradient_dtype);
  RETURN_IF_ERROR(line.Parse());
  ASSIGN_OR_RETURN(const int64_t size, CountIn(parameters));
  std::unique_ptr<Device> device = cpu::NewDevice(cpu::UsableCores());
  if (device_name != "cpu") {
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
  const DType gradients = gradient_dtype == "fp16" ? DType::kF16 : DType::kF32;
  for (const auto& [tensor, dtype] : {std::pair{&update.gradients, gradients},
                                      {&update.master, DType::kF32},
                                      {&update.m, DType::kF32},
                                      {&update.v, DType::kF32},
                                      {&update.weights, DType::kF16}}) {
    ASSIGN_OR_RETURN(*tensor, allocate(dtype, size));
    stream->Run(op::Fill{*tensor, 0.01F});
  }
  ASSIGN_OR_RETURN(const Tensor sums, allocate(DType::kF64, 1));
  update.moved = sums;

  const std::vector<Op> works[] = {{op::Copy{update.master, update.m}},
                                   {op::Add{update.master, update.m}},
                                   {op::Scan{update.gradients, all, sums}, update}};
  std::vector<double> seconds[std::size(works)];
  for (int round = 0; round < kRounds; ++round) {
    for (size_t i = 0; i < std::size(works); ++i) {
      ASSIGN_OR_RETURN(seconds[i].emplace_back(), Seconds(*stream, works[i]));
    }
  }
  const auto median = [&](int work) {
    return std::ranges::sort(seconds[work]), seconds[work][kRounds / 2];
  };
  // Both passes read the gradient. The update also reads 12 bytes, and writes 14.
  const int64_t moved = (2 * SizeOf(gradients) + 26) * size;
  std::cout << absl::StreamFormat(R"({"copy_bytes_per_second": %g, "add_bytes_per_second": %g, )"
                                  R"("passes_bytes_per_second": %g, "passes_seconds": %g})",
                                  8 * size / median(0), 12 * size / median(1), moved / median(2),
                                  median(2))
            << "\n";
  return kExitDone;
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  return lockstep::Conclude(lockstep::Main(std::span(argv, argc)));
}
