#include "kernels/cuda/gemm.h"

#include <algorithm>
#include <bit>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "base/error.h"
#include "base/status_macros.h"
#include "kernels/cuda/kernels.h"
#include "kernels/errors.h"

namespace lockstep::cuda {
namespace {

absl::Status Check(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  return HostError("cuBLASLt: ", cublasLtGetStatusString(status));
}

// Returns whether cuBLASLt is saying that it has no algorithm. For operands of one row, it is known
// to say so with INVALID_VALUE.
bool IsRefusal(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE;
}

template <auto kDestroy>
struct Destroyer {
  void operator()(auto* descriptor) const { kDestroy(descriptor); }
};
template <typename Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<kDestroy>>;
using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
using Operation = Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy>;

// Sets an attribute of any kind of descriptor. The type of `value` must be the attribute's.
absl::Status Set(auto setter, const auto& descriptor, auto attribute, auto value) {
  const void* address = static_cast<const void*>(&value);
  // NOLINTNEXTLINE(bugprone-sizeof-expression): a value may be a pointer.
  return Check(setter(descriptor.get(), attribute, address, sizeof value));
}

cudaDataType TypeOf(DType dtype) {
  if (dtype == DType::kF16) return CUDA_R_16F;
  return dtype == DType::kBF16 ? CUDA_R_16BF : CUDA_R_32F;
}

// Returns the alignment in bytes that every row of every matrix has. Unless it is told, cuBLASLt's
// heuristic assumes 256.
uint32_t AlignmentOf(const Operand& operand) {
  const uint64_t strides = (operand.row_stride | operand.batch_stride) * SizeOf(operand.dtype);
  return 1U << std::countr_zero(reinterpret_cast<uintptr_t>(operand.data) | strides | 256);
}

// cuBLASLt is column-major, so it sees each of our matrices as its transpose.
absl::StatusOr<Layout> Describe(const Operand& operand, int64_t rows, int64_t cols, int64_t batch) {
  if (operand.transposed) std::swap(rows, cols);
  cublasLtMatrixLayout_t created = nullptr;
  RETURN_IF_ERROR(Check(
      cublasLtMatrixLayoutCreate(&created, TypeOf(operand.dtype), cols, rows, operand.row_stride)));
  Layout layout(created);
  if (batch > 1) {
    RETURN_IF_ERROR(Set(cublasLtMatrixLayoutSetAttribute, layout,
                        CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch)));
    RETURN_IF_ERROR(Set(cublasLtMatrixLayoutSetAttribute, layout,
                        CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, operand.batch_stride));
  }
  return layout;
}

// A plan serves every layer of one shape, but the heuristic sees only the first layer's bias and
// GELU pointers. So all of them must be fully aligned. cuBLASLt also wants GELU's rows in whole
// 16-byte pieces.
bool SuitsEpilogue(const Product& product) {
  const auto aligned = [](const void* data) {
    return reinterpret_cast<uintptr_t>(data) % 256 == 0;
  };
  return aligned(product.bias) && aligned(product.gelu_input) &&
         (product.gelu_input == nullptr || product.c.row_stride % 8 == 0);
}

absl::Status DescribeEpilogue(const Product& product, const Operation& operation) {
  if (product.epilogue == Epilogue::kNone) return absl::OkStatus();
  const auto describe = [&](auto attribute, auto value) {
    return Set(cublasLtMatmulDescSetAttribute, operation, attribute, value);
  };
  constexpr cublasLtEpilogue_t kEpilogues[] = {CUBLASLT_EPILOGUE_DEFAULT, CUBLASLT_EPILOGUE_BIAS,
                                               CUBLASLT_EPILOGUE_GELU_AUX_BIAS,
                                               // In Epilogue's order.
                                               CUBLASLT_EPILOGUE_DGELU};
  RETURN_IF_ERROR(
      describe(CUBLASLT_MATMUL_DESC_EPILOGUE, kEpilogues[static_cast<int>(product.epilogue)]));
  if (product.bias != nullptr)
    RETURN_IF_ERROR(describe(CUBLASLT_MATMUL_DESC_BIAS_POINTER, product.bias));
  if (product.gelu_input == nullptr) return absl::OkStatus();
  RETURN_IF_ERROR(describe(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, product.gelu_input));
  return describe(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, product.c.row_stride);
}

}  // namespace

// cuBLASLt is column-major and computes c' = b' a', so our b is its A.
struct Gemm::Plan {
  Operation operation;
  Layout a, b, c;
  cublasLtMatmulHeuristicResult_t choice = {};
  int choices = 0;
};

absl::StatusOr<std::unique_ptr<Gemm>> Gemm::Create(Queue& queue, Tensor workspace) {
  cublasLtHandle_t handle = nullptr;
  RETURN_IF_ERROR(Check(cublasLtCreate(&handle)));
  return absl::WrapUnique(new Gemm(handle, queue, workspace));
}

Gemm::Gemm(cublasLtHandle_t handle, Queue& queue, Tensor workspace)
    : handle_(handle), queue_(queue), workspace_(workspace) {}

Gemm::~Gemm() { cublasLtDestroy(handle_); }

absl::Status Gemm::Run(const Product& product) {
  const auto& [a, b, c, m, n, k, batch, alpha, beta, epilogue, bias, gelu_input, hidden] = product;
  CHECK(hidden == nullptr || (alpha == 1 && beta == 1));
  if (!SuitsEpilogue(product)) return UnsupportedError("the epilogue's tensors are not aligned");
  const auto kind = [](const Operand& operand) {
    return static_cast<int64_t>(operand.dtype) * 2 + (operand.transposed ? 1 : 0);
  };
  std::unique_ptr<Plan>& plan = plans_[{
      m, n, k, batch, static_cast<int64_t>(epilogue), kind(a), kind(b), kind(c), a.row_stride,
      b.row_stride, c.row_stride, a.batch_stride, b.batch_stride, c.batch_stride, AlignmentOf(a),
      AlignmentOf(b), AlignmentOf(c), hidden != nullptr ? 1 : 0}];
  if (plan == nullptr) {
    auto made = std::make_unique<Plan>();
    RETURN_IF_ERROR(MakePlan(product, *made));
    plan = std::move(made);
  }
  if (plan->choices == 0 && epilogue == Epilogue::kNone && std::min({m, n, k}) == 1) {
    LaunchThinProduct(queue_, product);
    return absl::OkStatus();
  }
  if (plan->choices == 0) {
    return UnsupportedError(
        absl::StrCat("cuBLASLt has no algorithm for ", batch, " products of ", m, " x ", k, " by ",
                     k, " x ", n, ". Use model sizes that are multiples of 8 on each rank."));
  }
  RETURN_IF_ERROR(DescribeEpilogue(product, plan->operation));
  const cublasStatus_t status = cublasLtMatmul(
      handle_, plan->operation.get(), hidden != nullptr ? hidden : &alpha, b.data, plan->b.get(),
      a.data, plan->a.get(), hidden != nullptr ? hidden : &beta, c.data, plan->c.get(), c.data,
      plan->c.get(), &plan->choice.algo, workspace_.data(), workspace_.bytes(), queue_.stream);
  if (epilogue == Epilogue::kNone || !IsRefusal(status)) return Check(status);
  plan->choices = 0;
  return UnsupportedError("cuBLASLt will not run the epilogue that it chose an algorithm for");
}

// Takes the heuristic's first choice. Timing the candidates would make the bits depend on luck.
absl::Status Gemm::MakePlan(const Product& product, Plan& plan) const {
  cublasLtMatmulDesc_t operation = nullptr;
  RETURN_IF_ERROR(Check(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F)));
  plan.operation.reset(operation);
  const auto describe = [&](auto attribute, auto value) {
    return Set(cublasLtMatmulDescSetAttribute, plan.operation, attribute, value);
  };
  RETURN_IF_ERROR(
      describe(CUBLASLT_MATMUL_DESC_TRANSA, product.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N));
  RETURN_IF_ERROR(
      describe(CUBLASLT_MATMUL_DESC_TRANSB, product.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N));
  if (product.hidden_one != nullptr)
    RETURN_IF_ERROR(describe(CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_POINTER_MODE_DEVICE));
  RETURN_IF_ERROR(DescribeEpilogue(product, plan.operation));
  ASSIGN_OR_RETURN(plan.a, Describe(product.a, product.m, product.k, product.batch));
  ASSIGN_OR_RETURN(plan.b, Describe(product.b, product.k, product.n, product.batch));
  ASSIGN_OR_RETURN(plan.c, Describe(product.c, product.m, product.n, product.batch));

  cublasLtMatmulPreference_t created = nullptr;
  RETURN_IF_ERROR(Check(cublasLtMatmulPreferenceCreate(&created)));
  const Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> preference(created);
  const auto prefer = [&](auto attribute, auto value) {
    return Set(cublasLtMatmulPreferenceSetAttribute, preference, attribute, value);
  };
  RETURN_IF_ERROR(
      prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, static_cast<uint64_t>(workspace_.bytes())));
  // The other schemes for splitting k add partial sums in 16 bits, or in no fixed order.
  RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                         uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE}));
  RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, AlignmentOf(product.b)));
  RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, AlignmentOf(product.a)));
  RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, AlignmentOf(product.c)));
  RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, AlignmentOf(product.c)));
  const cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(handle_, operation, plan.b.get(), plan.a.get(), plan.c.get(),
                                     plan.c.get(), created, 1, &plan.choice, &plan.choices);
  if (!IsRefusal(status)) return Check(status);
  plan.choices = 0;
  return absl::OkStatus();
}

}  // namespace lockstep::cuda
