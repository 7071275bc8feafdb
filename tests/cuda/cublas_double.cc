// A strict stand-in for cuBLASLt's handle, heuristic and product. The descriptors are the real
// library's, which work without a GPU, so it checks their attributes' sizes and values itself.
//
// DOUBLE_GELU=erf gives its epilogues the other form of GELU. With `none` it has no algorithm for
// them, and with `balks` it has one that it will not run.
#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <map>
#include <numbers>
#include <vector>

#include "tests/cuda/counting.h"
#include "tests/cuda/runtime_double.h"

struct cublasLtContext {
  std::map<void*, cudaStream_t> users;  // The stream that uses each workspace.
};

namespace {

using lockstep::doubles::IsDeviceMemory;
using lockstep::doubles::Require;
using lockstep::doubles::SettingIs;

double Gelu(double x, bool erf_form) {
  if (erf_form) return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

template <typename T>
T Get(auto getter, auto descriptor, auto attribute) {
  T value = {};
  size_t written = 0;
  Require(getter(descriptor, attribute, static_cast<void*>(&value), sizeof(T), &written) ==
              CUBLAS_STATUS_SUCCESS,
          "a descriptor is valid");
  return value;
}

// A batch of column-major matrices.
struct Layout {
  explicit Layout(cublasLtMatrixLayout_t layout)
      : type(Get<cudaDataType>(cublasLtMatrixLayoutGetAttribute, layout,
                               CUBLASLT_MATRIX_LAYOUT_TYPE)),
        rows(Get<int64_t>(cublasLtMatrixLayoutGetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_ROWS)),
        cols(Get<int64_t>(cublasLtMatrixLayoutGetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_COLS)),
        ld(Get<int64_t>(cublasLtMatrixLayoutGetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_LD)),
        batch(Get<int32_t>(cublasLtMatrixLayoutGetAttribute, layout,
                           CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT)),
        stride(Get<int64_t>(cublasLtMatrixLayoutGetAttribute, layout,
                            CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET)) {
    Require(Get<int32_t>(cublasLtMatrixLayoutGetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_ORDER) ==
                CUBLASLT_ORDER_COL,
            "layouts are column-major");
    Require(rows > 0 && cols > 0 && ld >= rows, "a leading dimension is at least the rows");
  }

  bool operator==(const Layout&) const = default;

  int64_t element_bytes() const { return type == CUDA_R_32F ? 4 : 2; }
  double bytes() const { return static_cast<double>(batch * cols * rows * element_bytes()); }
  int64_t extent() const {
    return ((batch - 1) * stride + (cols - 1) * ld + rows) * element_bytes();
  }

  float Read(const void* data, int64_t index) const {
    if (type == CUDA_R_16F) return static_cast<const __half*>(data)[index];
    if (type == CUDA_R_16BF) return static_cast<const __nv_bfloat16*>(data)[index];
    return static_cast<const float*>(data)[index];
  }

  void Write(void* data, int64_t index, float value) const {
    if (type == CUDA_R_16F) static_cast<__half*>(data)[index] = value;
    if (type == CUDA_R_16BF) static_cast<__nv_bfloat16*>(data)[index] = value;
    if (type == CUDA_R_32F) static_cast<float*>(data)[index] = value;
  }

  // Returns one matrix of the batch, or its transpose, as a dense column-major one in fp32.
  std::vector<float> Dense(const void* data, int64_t index, bool transposed) const {
    std::vector<float> values(rows * cols);
    for (int64_t col = 0; col < cols; ++col) {
      for (int64_t row = 0; row < rows; ++row)
        values[transposed ? row * cols + col : col * rows + row] =
            Read(data, index * stride + col * ld + row);
    }
    return values;
  }

  cudaDataType type;
  int64_t rows, cols, ld, batch, stride;
};

struct Problem {
  Problem(cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t layout_a,
          cublasLtMatrixLayout_t layout_b, cublasLtMatrixLayout_t layout_c,
          cublasLtMatrixLayout_t layout_d)
      : a(layout_a), b(layout_b), d(layout_d) {
    const auto get = [&](auto attribute) {
      return Get<int32_t>(cublasLtMatmulDescGetAttribute, operation, attribute);
    };
    transpose_a = get(CUBLASLT_MATMUL_DESC_TRANSA) == CUBLAS_OP_T;
    transpose_b = get(CUBLASLT_MATMUL_DESC_TRANSB) == CUBLAS_OP_T;
    factors_on_device = get(CUBLASLT_MATMUL_DESC_POINTER_MODE) == CUBLASLT_POINTER_MODE_DEVICE;
    k = transpose_a ? a.rows : a.cols;
    Require(get(CUBLASLT_MATMUL_DESC_COMPUTE_TYPE) == CUBLAS_COMPUTE_32F &&
                get(CUBLASLT_MATMUL_DESC_SCALE_TYPE) == CUDA_R_32F,
            "products accumulate in fp32, and never use TF32");
    Require(Layout(layout_c) == d, "C and D have identical descriptors");
    Require(a.type == b.type && (d.type == a.type || d.type == CUDA_R_32F),
            "D is of A's and B's type, or fp32");
    Require((transpose_a ? a.cols : a.rows) == d.rows &&
                (transpose_b ? b.rows : b.cols) == d.cols && (transpose_b ? b.cols : b.rows) == k,
            "the shapes of a product agree");
    Require(a.batch == d.batch && b.batch == d.batch && (d.batch == 1 || d.stride >= d.cols * d.ld),
            "batches agree, and outputs do not overlap");
    if (const int32_t epilogue = get(CUBLASLT_MATMUL_DESC_EPILOGUE);
        epilogue != CUBLASLT_EPILOGUE_DEFAULT)
      ReadEpilogue(epilogue, operation);
  }

  void ReadEpilogue(int32_t epilogue, cublasLtMatmulDesc_t operation) {
    Require((epilogue == CUBLASLT_EPILOGUE_BIAS || epilogue == CUBLASLT_EPILOGUE_GELU_AUX_BIAS ||
             epilogue == CUBLASLT_EPILOGUE_DGELU) &&
                d.type == a.type && d.batch == 1,
            "the only epilogues relied on are a bias and GELU, on an output of the inputs' type");
    if (epilogue != CUBLASLT_EPILOGUE_DGELU) {
      bias = Get<const void*>(cublasLtMatmulDescGetAttribute, operation,
                              CUBLASLT_MATMUL_DESC_BIAS_POINTER);
      Require(IsDeviceMemory(bias, d.rows * d.element_bytes()), "the bias is in device memory");
    }
    if (epilogue == CUBLASLT_EPILOGUE_BIAS) return;
    gelu_input = Get<void*>(cublasLtMatmulDescGetAttribute, operation,
                            CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER);
    gelu_ld = Get<int64_t>(cublasLtMatmulDescGetAttribute, operation,
                           CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD);
    Require(gelu_ld % 8 == 0 && gelu_ld >= d.rows &&
                IsDeviceMemory(gelu_input, d.cols * gelu_ld * d.element_bytes()),
            "GELU's input is in device memory, with a leading dimension that is a multiple of 8");
  }

  int64_t Signature() const {
    return ((d.rows * 65599 + d.cols) * 257 + k) * 64 + d.type * 4 + (bias == nullptr ? 0 : 1) +
           (gelu_input == nullptr ? 0 : 2);
  }

  lockstep::doubles::Launch Cost(float beta) const {
    const int passes = 1 + (beta == 0 ? 0 : 1) + (gelu_input == nullptr ? 0 : 1);
    return {2.0 * d.batch * d.rows * d.cols * k, a.bytes() + b.bytes() + passes * d.bytes()};
  }

  // Applies the epilogue to one result. With a bias it writes `gelu_input`, and without one it
  // reads it.
  float Finish(float value, int64_t row, int64_t col) const {
    if (bias != nullptr) value += d.Read(bias, row);
    if (gelu_input == nullptr) return value;
    const int64_t at = col * gelu_ld + row;
    if (bias != nullptr) {
      d.Write(gelu_input, at, value);
      return static_cast<float>(Gelu(value, erf_form));
    }
    constexpr double kStep = 0x1p-14;
    const double x = d.Read(gelu_input, at);
    return static_cast<float>(value * (Gelu(x + kStep, erf_form) - Gelu(x - kStep, erf_form)) /
                              (2 * kStep));
  }

  void Compute(float alpha, const void* data_a, const void* data_b, float beta,
               void* data_d) const {
    for (int64_t index = 0; index < d.batch; ++index) {
      const std::vector<float> left = a.Dense(data_a, index, transpose_a);
      const std::vector<float> right = b.Dense(data_b, index, transpose_b);
      for (int64_t col = 0; col < d.cols; ++col) {
        std::vector<float> sums(d.rows);
        for (int64_t i = 0; i < k; ++i) {
          for (int64_t row = 0; row < d.rows; ++row)
            sums[row] += left[i * d.rows + row] * right[col * k + i];
        }
        for (int64_t row = 0; row < d.rows; ++row) {
          const int64_t at = index * d.stride + col * d.ld + row;
          const float old = beta == 0 ? 0 : beta * d.Read(data_d, at);
          if (beta == 1 && !factors_on_device && d.type != CUDA_R_32F) {
            // As on Hopper, the product is rounded first.
            d.Write(data_d, at, alpha * sums[row]);
            d.Write(data_d, at, old + d.Read(data_d, at));
          } else {
            d.Write(data_d, at, Finish(alpha * sums[row] + old, row, col));
          }
        }
      }
    }
  }

  Layout a, b, d;
  bool transpose_a, transpose_b, factors_on_device;
  int64_t k;
  const void* bias = nullptr;
  void* gelu_input = nullptr;
  int64_t gelu_ld = 0;
  bool erf_form = SettingIs("DOUBLE_GELU", "erf");
};

// The double's algorithm needs all the alignment and workspace that the heuristic was promised, so
// a false promise shows.
struct Algorithm {
  int64_t signature;
  uint64_t workspace_bytes;
  std::array<uint32_t, 4> alignments;
};
static_assert(sizeof(Algorithm) <= sizeof(cublasLtMatmulAlgo_t));

}  // namespace

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  lockstep::doubles::Trace("allocate");
  *handle = new cublasLtContext;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int requested,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int* returned) {
  lockstep::doubles::Trace("plan");
  const Problem problem(operation, a, b, c, d);
  const auto get = [&](auto attribute) {
    return Get<uint32_t>(cublasLtMatmulPreferenceGetAttribute, preference, attribute);
  };
  Require(
      get(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK) == CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE &&
          requested == 1,
      "for repeatable bits, k is split only in the compute type, and there is no choosing by "
      "timing");
  // The real library may have no algorithm, and has three ways to say so.
  if (std::min({problem.d.rows, problem.d.cols, problem.k}) == 1)
    return CUBLAS_STATUS_INVALID_VALUE;
  const bool lacks_epilogue =
      (problem.bias != nullptr && problem.d.rows % 8 != 0) ||
      (problem.gelu_input != nullptr && (problem.k % 8 != 0 || SettingIs("DOUBLE_GELU", "none")));
  *returned = lacks_epilogue ? 0 : 1;
  if (*returned == 0)
    return problem.d.rows % 2 == 0 ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
  const Algorithm algorithm = {problem.Signature(),
                               Get<uint64_t>(cublasLtMatmulPreferenceGetAttribute, preference,
                                             CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES),
                               {get(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES),
                                get(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES),
                                get(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES),
                                get(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES)}};
  results[0] = {.workspaceSize = algorithm.workspace_bytes, .state = CUBLAS_STATUS_SUCCESS};
  std::memcpy(&results[0].algo, &algorithm, sizeof algorithm);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t layout_a,
                              const void* b, cublasLtMatrixLayout_t layout_b, const void* beta,
                              const void* c, cublasLtMatrixLayout_t layout_c, void* d,
                              cublasLtMatrixLayout_t layout_d, const cublasLtMatmulAlgo_t* chosen,
                              void* workspace, size_t workspace_bytes, cudaStream_t stream) {
  const Problem problem(operation, layout_a, layout_b, layout_c, layout_d);
  Algorithm algorithm = {};
  std::memcpy(&algorithm, chosen, sizeof algorithm);
  Require(algorithm.signature == problem.Signature(),
          "an algorithm serves the problem that it was chosen for");
  if (problem.gelu_input != nullptr && SettingIs("DOUBLE_GELU", "balks"))
    return CUBLAS_STATUS_NOT_SUPPORTED;
  Require(c == d, "C is D");
  for (int i = 0; const auto& [data, layout] :
                  {std::pair(a, problem.a), {b, problem.b}, {c, problem.d}, {c, problem.d}}) {
    Require(IsDeviceMemory(data, layout.extent()), "a matrix lies within one device allocation");
    const uint64_t steps = (layout.ld | layout.stride) * layout.element_bytes();
    Require((reinterpret_cast<uintptr_t>(data) | steps) % algorithm.alignments[i++] == 0,
            "a matrix is as aligned as the heuristic was told");
  }
  Require(workspace_bytes >= algorithm.workspace_bytes &&
              IsDeviceMemory(workspace, workspace_bytes) &&
              reinterpret_cast<uintptr_t>(workspace) % 256 == 0,
          "the workspace is aligned device memory, as large as promised");
  Require(handle->users.emplace(workspace, stream).first->second == stream,
          "a workspace belongs to one stream");

  // A factor is read now from the host, or from the device when the product runs.
  const auto factor = [&](const void* address) {
    Require(IsDeviceMemory(address, sizeof(float)) == problem.factors_on_device,
            "alpha and beta are where the pointer mode says");
    const auto* value = static_cast<const float*>(address);
    return [value, later = problem.factors_on_device,
            now = problem.factors_on_device ? 0 : *value] { return later ? *value : now; };
  };
  const cudaError_t error =
      lockstep::doubles::Enqueue(stream, "matmul", [=, alpha = factor(alpha), beta = factor(beta)] {
        if (lockstep::doubles::IsCounting()) {
          lockstep::doubles::Count(problem.Cost(problem.factors_on_device ? 1 : beta()));
          return true;
        }
        // Spoils both ends of the workspace, in case anything else lives there.
        const size_t spoiled = std::min<size_t>(workspace_bytes, 1024);
        std::memset(workspace, 0xFF, spoiled);
        std::memset(static_cast<char*>(workspace) + workspace_bytes - spoiled, 0xFF, spoiled);
        problem.Compute(alpha(), a, b, beta(), d);
        return true;
      });
  return error == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}
