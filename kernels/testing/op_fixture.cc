#include "kernels/testing/op_fixture.h"

#include <cmath>

namespace lockstep {
namespace {

// Calls `visit` with a value of the C++ type behind `dtype`.
template <typename Visit>
auto WithType(DType dtype, Visit visit) {
  if (dtype == DType::kF16) return visit(_Float16{});
  if (dtype == DType::kBF16) return visit(__bf16{});
  if (dtype == DType::kF64) return visit(double{});
  if (dtype == DType::kI32) return visit(int32_t{});
  return visit(float{});
}

double SmallestStep(DType dtype) { return dtype == DType::kF16 ? 0x1p-24 : 0x1p-126; }

}  // namespace

double RoundTo(DType dtype, double value) {
  return WithType(dtype, [&]<typename T>(T) { return static_cast<double>(static_cast<T>(value)); });
}

double UnitRoundoff(DType dtype) {
  if (dtype == DType::kF16) return 0x1p-11;
  if (dtype == DType::kBF16) return 0x1p-8;
  return dtype == DType::kF64 ? 0x1p-53 : 0x1p-24;
}

std::string OpTest::Name(const testing::TestParamInfo<ParamType>& info) {
  const auto& [backend, dtype] = info.param;
  return backend.name + (dtype == DType::kF32 ? "_fp32" : dtype == DType::kF16 ? "_fp16" : "_bf16");
}

void OpTest::SetUp() {
  device_ = std::get<Backend>(GetParam()).open();
  if (device_ == nullptr) GTEST_SKIP() << "not available on this machine";
  OpenStream({.dtype = dtype(),
              .sequences = large_shapes() ? 7 : 3,
              .length = 300,
              .heads = 3,
              .head_width = large_shapes() ? 64 : 24,
              .widest = 1100,
              .largest_scan = 200'000});
}

void OpTest::OpenStream(const Workload& workload) {
  const int64_t bytes = device_->WorkspaceBytes(workload);
  ASSERT_OK_AND_ASSIGN(stream_,
                       device_->NewStream(Allocate(DType::kByte, 1, bytes, Memory::kDevice)));
}

std::vector<DType> OpTest::GradientDtypes() const {
  if (dtype() == DType::kF32) return {DType::kF32};
  return {DType::kF32, dtype()};
}

Matrix OpTest::Random(int64_t rows, int64_t cols, double deviation, double mean) {
  Matrix matrix(rows, cols);
  std::normal_distribution<double> normal(mean, deviation);
  for (double& value : matrix.values) value = RoundTo(dtype(), normal(random_));
  return matrix;
}

Tensor OpTest::Allocate(DType dtype, int64_t rows, int64_t cols, Memory memory) {
  buffers_.push_back(device_->Allocate(rows * cols * SizeOf(dtype), memory).value());
  return {buffers_.back().get(), dtype, rows, cols};
}

Tensor OpTest::Put(const Matrix& matrix, DType dtype) {
  const Tensor host = Allocate(dtype, matrix.rows, matrix.cols, Memory::kHost);
  WithType(dtype, [&]<typename T>(T) {
    auto* to = static_cast<T*>(host.data());
    for (const double value : matrix.values) *to++ = static_cast<T>(value);
  });
  const Tensor tensor = Allocate(dtype, matrix.rows, matrix.cols, Memory::kDevice);
  Run(op::Copy{host, tensor});
  return tensor;
}

Tensor OpTest::PutIntegers(const std::vector<int32_t>& values) {
  Matrix matrix(1, std::ssize(values));
  matrix.values.assign(values.begin(), values.end());
  return Put(matrix, DType::kI32);
}

Matrix OpTest::Get(const Tensor& tensor) {
  const Tensor host = Allocate(tensor.dtype(), tensor.rows(), tensor.cols(), Memory::kHost);
  Run(op::Copy{tensor, host});
  EXPECT_OK(Wait());
  Matrix matrix(tensor.rows(), tensor.cols());
  WithType(tensor.dtype(), [&]<typename T>(T) {
    const auto* from = static_cast<const T*>(host.data());
    for (double& value : matrix.values) value = static_cast<double>(*from++);
  });
  return matrix;
}

testing::AssertionResult OpTest::AbsentOrEqual(const Tensor& tensor, const Tensor& want) {
  if (!tensor || Get(tensor).values == Get(want).values) return testing::AssertionSuccess();
  return testing::AssertionFailure() << tensor.rows() << " x " << tensor.cols() << " values differ";
}

testing::AssertionResult OpTest::Matches(const Tensor& tensor, const Matrix& want, double slack) {
  const Matrix got = Get(tensor);
  if (got.values.size() != want.values.size()) return testing::AssertionFailure() << "wrong size";
  for (size_t i = 0; i < want.values.size(); ++i) {
    const double limit = UnitRoundoff(tensor.dtype()) * std::abs(want.values[i]) +
                         SmallestStep(tensor.dtype()) + slack;
    if (got.values[i] != want.values[i] && !(std::abs(got.values[i] - want.values[i]) <= limit)) {
      return testing::AssertionFailure() << "[" << i / got.cols << ", " << i % got.cols << "] of "
                                         << got.rows << " x " << got.cols << " is " << got.values[i]
                                         << ", not within " << limit << " of " << want.values[i];
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace lockstep
