// The product of columns that a low-rank adapter is made of, against a scalar version in double.
#include "kernels/testing/op_fixture.h"

namespace lockstep {
namespace {

// The columns of each operand lie between these many others.
constexpr int64_t kBefore = 3, kAfter = 2;
constexpr float kScale = 0.375F;

double ElementOf(const Matrix& stored, bool transposed, int64_t row, int64_t col) {
  return transposed ? stored(col, kBefore + row) : stored(row, kBefore + col);
}

TEST_P(OpTest, MatMulChangesOnlyItsOwnColumns) {
  struct Case {
    int64_t m, n, k;
    bool transpose_a, transpose_b;
    op::Write write;
  };
  for (const auto& [m, n, k, transpose_a, transpose_b, write] :
       {Case{53, 4, 21, false, true, op::Write::kSet}, Case{9, 70, 1, false, true, op::Write::kAdd},
        Case{7, 19, 5, false, false, op::Write::kAdd}, Case{1, 9, 13, true, false, op::Write::kSet},
        Case{11, 3, 400, true, false, op::Write::kAdd}}) {
    const auto stored = [&](int64_t rows, int64_t cols, bool transposed) {
      if (transposed) std::swap(rows, cols);
      return Random(rows, kBefore + cols + kAfter);
    };
    const auto columns = [](Tensor tensor, bool transposed) {
      return op::Columns{tensor, kBefore, tensor.cols() - kBefore - kAfter, transposed};
    };
    const Matrix a = stored(m, k, transpose_a), b = stored(k, n, transpose_b);
    Matrix c = stored(m, n, false), want = c;
    double largest = 0;
    for (int64_t row = 0; row < m; ++row) {
      for (int64_t col = 0; col < n; ++col) {
        double product = 0;
        for (int64_t i = 0; i < k; ++i)
          product += kScale * ElementOf(a, transpose_a, row, i) * ElementOf(b, transpose_b, i, col);
        largest = std::max(largest, std::abs(product));
        double& old = c(row, kBefore + col);
        want(row, kBefore + col) = write == op::Write::kAdd ? old + product : product;
        if (write == op::Write::kSet) old = kNan;
      }
    }
    for (const DType type : GradientDtypes()) {
      const Tensor result = Put(c, type);
      Run(op::MatMul{columns(Put(a), transpose_a), columns(Put(b), transpose_b),
                     columns(result, false), kScale, write});
      const double rounded_product = write == op::Write::kAdd ? UnitRoundoff(type) * largest : 0;
      EXPECT_TRUE(Matches(result, want, SumSlack(k) + rounded_product)) << m << " x " << n;
    }
  }
}

}  // namespace
}  // namespace lockstep
