// The fixture of the op suite. It moves matrices of doubles to and from any back end's device, so
// that one set of tests serves them all.
#pragma once

#include <functional>
#include <limits>
#include <memory>
#include <random>
#include <string>
#include <tuple>
#include <vector>

#include "base/testing.h"
#include "kernels/device.h"

namespace lockstep {

inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

struct Backend {
  std::string name;
  std::function<std::unique_ptr<Device>()> open;  // Returns null if this machine cannot run it.
  // Whether it also gets shapes with several tiles in every direction, at which a library may
  // change its algorithm. They are too slow for the CUDA harness and for ASan.
  bool large_shapes = false;
};

struct Matrix {
  Matrix(int64_t rows, int64_t cols, double value = 0)
      : rows(rows), cols(cols), values(rows * cols, value) {}

  double& operator()(int64_t row, int64_t col) { return values[row * cols + col]; }
  double operator()(int64_t row, int64_t col) const { return values[row * cols + col]; }

  int64_t rows, cols;
  std::vector<double> values;
};

struct AttentionCase {
  int64_t sequences, length, heads, width;
  int64_t group = 1;
  float scale = 0;
  int64_t window = 0;
  std::vector<int32_t> offsets;  // As in op::Documents.
  int64_t longest = 0;
  // A fused backward pass takes each query's sum of p d_p from y, which has been rounded. That
  // error is as large as those of the rounded probabilities, and comes on top of them.
  bool fused = false;
};

// Returns the nearest value of a type, by the compiler's own conversions.
double RoundTo(DType dtype, double value);

// Returns the largest relative error of rounding once.
double UnitRoundoff(DType dtype);

class OpTest : public testing::TestWithParam<std::tuple<Backend, DType>> {
 public:
  static auto Precisions() { return testing::Values(DType::kF32, DType::kF16, DType::kBF16); }
  static std::string Name(const testing::TestParamInfo<ParamType>& info);

 protected:
  void SetUp() override;

  DType dtype() const { return std::get<DType>(GetParam()); }
  bool large_shapes() const { return std::get<Backend>(GetParam()).large_shapes; }
  std::vector<DType> GradientDtypes() const;

  // Returns seeded normal values that model precision holds exactly.
  Matrix Random(int64_t rows, int64_t cols, double deviation = 1, double mean = 0);

  // Each tensor is an allocation of its own, of the exact size, so that ASan sees any overrun.
  Tensor Put(const Matrix& matrix, DType dtype);
  Tensor Put(const Matrix& matrix) { return Put(matrix, dtype()); }
  Tensor PutIntegers(const std::vector<int32_t>& values);
  // Returns a tensor for an output, full of NaN so that an element that the op skips shows.
  Tensor Output(int64_t rows, int64_t cols, DType dtype) {
    return Put(Matrix(rows, cols, kNan), dtype);
  }
  Tensor Output(int64_t rows, int64_t cols) { return Output(rows, cols, dtype()); }
  Matrix Get(const Tensor& tensor);

  void Run(const Op& op) { stream_->Run(op); }

  Device& device() const { return *device_; }
  Stream& stream() const { return *stream_; }
  void OpenStream(const Workload& workload);  // Replaces the stream that a test starts with.

  // Runs both passes on random inputs, and compares them with the definition.
  void CheckAttention(const AttentionCase& shape);
  // Checks that op::LinearGeluBackward gives the same results with any of its parameters frozen.
  void CheckFrozenLinearGelu(int64_t width);

  // Compares a tensor with its true values. Each element may be off by one rounding to the tensor's
  // type, plus `slack`.
  testing::AssertionResult Matches(const Tensor& tensor, const Matrix& want, double slack);

  // Whether two tensors hold the same values, with no NaN among them. An absent `tensor` passes,
  // since it stands for a result that the op was told to leave out.
  testing::AssertionResult AbsentOrEqual(const Tensor& tensor, const Tensor& want);

  // Returns a slack for an fp32 sum of `terms` values of about this size. Errors add like a random
  // walk, and so do the partial sums that they are relative to.
  static double SumSlack(int64_t terms, double size = 1) {
    return (4.0 * terms + 16) * size * UnitRoundoff(DType::kF32);
  }

 private:
  Tensor Allocate(DType dtype, int64_t rows, int64_t cols, Memory memory);
  absl::Status Wait() { return stream_->Wait(absl::Now() + absl::Minutes(5)); }

  std::mt19937_64 random_{1};  // NOLINT(bugprone-random-generator-seed)
  std::unique_ptr<Device> device_;
  std::vector<Buffer> buffers_;
  std::unique_ptr<Stream> stream_;
};

}  // namespace lockstep
