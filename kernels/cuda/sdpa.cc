// The only file that includes cuDNN's front end, which takes a minute to compile.
#include "kernels/cuda/sdpa.h"

#include <cudnn_frontend.h>
#include <dlfcn.h>

#include <cstdlib>
#include <map>
#include <unordered_map>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "kernels/errors.h"

// The front end finds every function of cuDNN through this, so the worker links none.
void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace lockstep::cuda {
namespace {

namespace fe = cudnn_frontend;
using Node = std::shared_ptr<fe::graph::Tensor_attributes>;

constexpr int kOldestVersion = 91900;

// The names by which a plan knows its tensors. Each use of a list has a name of its own.
enum Uid : uint8_t {
  kQ = 1,
  kK,
  kV,
  kY,
  kStatistics,
  kDq,
  kDk,
  kDv,
  kDy,
  kQueryLengths,
  kKeyLengths,
  kOffsetsOf = 32,  // Plus the name of the tensor that they belong to.
};

absl::Status Check(fe::error_t error) {
  if (error.is_good()) return absl::OkStatus();
  const std::string text = error.get_message();
  return UnsupportedError(absl::StrCat(
      "cuDNN: ", absl::StripAsciiWhitespace(text.substr(0, text.find('\n')).substr(0, 300))));
}

// The front end also throws, as when the library lacks a function.
absl::Status Catching(absl::FunctionRef<absl::Status()> call) {
  try {
    return call();
  } catch (const std::exception& error) {
    return UnsupportedError(absl::StrCat("cuDNN: ", error.what()));
  }
}

// Adds the tensors and the one operation of an SdpaGraph to one of cuDNN's.
class GraphWriter {
 public:
  GraphWriter(const SdpaGraph& wanted, fe::graph::Graph& graph)
      : wanted_(wanted), shape_(wanted.shape), graph_(graph) {}

  void Write() {
    graph_
        .set_io_data_type(shape_.dtype == DType::kF16 ? fe::DataType_t::HALF
                                                      : fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    const Node q = AsHeads(Input(), kQ), k = AsHeads(Input(), kK), v = AsHeads(Input(), kV);
    if (!wanted_.backward) {
      const auto [y, statistics] =
          graph_.sdpa(q, k, v, Masked(fe::graph::SDPA_attributes().set_generate_stats(true)));
      AsHeads(y, kY)->set_output(true);
      AsStatistics(statistics)->set_output(true);
      return;
    }
    const Node y = AsHeads(Input(), kY), d_y = AsHeads(Input(), kDy);
    const auto [d_q, d_k, d_v] = graph_.sdpa_backward(
        q, k, v, y, d_y, AsStatistics(Input()),
        Masked(fe::graph::SDPA_backward_attributes().set_deterministic_algorithm(
            wanted_.deterministic)));
    AsHeads(d_q, kDq)->set_output(true);
    AsHeads(d_k, kDk)->set_output(true);
    AsHeads(d_v, kDv)->set_output(true);
  }

 private:
  Node Input() { return graph_.tensor(fe::graph::Tensor_attributes()); }

  Node List(int64_t uid, int64_t size, fe::DataType_t type) {
    Node list = Input();
    list->set_uid(uid).set_dim({size, 1, 1, 1}).set_stride({1, 1, 1, 1}).set_data_type(type);
    return list;
  }

  // cuDNN's dimensions are [batch, head, token, element]. These strides read them from rows that
  // hold all of a token's heads side by side.
  Node AsHeads(Node node, Uid uid) {
    const bool shared = uid == kK || uid == kV || uid == kDk || uid == kDv;
    const int64_t row = uid == kY || uid == kDy ? wanted_.y_stride : wanted_.qkv_stride;
    node->set_uid(uid)
        .set_dim({shape_.batch, shared ? shape_.kv_heads : shape_.heads, shape_.length,
                  shape_.head_width})
        .set_stride({shape_.length * row, shape_.head_width, row, 1});
    if (shape_.packed)
      node->set_ragged_offset(List(kOffsetsOf + uid, shape_.batch + 1, fe::DataType_t::INT64));
    return node;
  }

  // The statistics are not ragged even for packed documents, since cuDNN refuses that on Ampere.
  Node AsStatistics(Node node) const {
    node->set_uid(kStatistics)
        .set_dim({shape_.batch, shape_.heads, shape_.length, 1})
        .set_stride({shape_.heads * shape_.length, shape_.length, 1, 1})
        .set_data_type(fe::DataType_t::FLOAT)
        .set_alignment(wanted_.statistics_alignment);
    return node;
  }

  template <typename Attributes>
  Attributes Masked(Attributes attributes) {
    attributes.set_attn_scale(shape_.scale).set_diagonal_band_right_bound(0);
    if (shape_.window > 0) attributes.set_diagonal_band_left_bound(static_cast<int>(shape_.window));
    if (shape_.packed) {
      attributes.set_padding_mask(true)
          .set_seq_len_q(List(kQueryLengths, shape_.batch, fe::DataType_t::INT32))
          .set_seq_len_kv(List(kKeyLengths, shape_.batch, fe::DataType_t::INT32));
    }
    return attributes;
  }

  const SdpaGraph& wanted_;
  const AttentionShape& shape_;
  fe::graph::Graph& graph_;
};

class Plan final : public Sdpa {
 public:
  // With no handle, `properties` describes the card.
  static absl::StatusOr<std::unique_ptr<Sdpa>> Build(const SdpaGraph& wanted, int architecture,
                                                     cudnnHandle_t handle,
                                                     const std::string& properties) {
    auto plan = std::make_unique<Plan>(handle);
    RETURN_IF_ERROR(Catching([&] { return plan->Compile(wanted, architecture, properties); }));
    return plan;
  }

  explicit Plan(cudnnHandle_t handle) : handle_(handle) {}

  int64_t workspace_bytes() const override { return graph_.get_workspace_size(); }

  absl::Status Run(CUstream_st* stream, const SdpaTensors& t, void* workspace) const override {
    std::unordered_map<int64_t, void*> addresses = {{kStatistics, t.statistics}};
    const auto bind = [&](Uid uid, void* address, void* offsets) {
      if (address == nullptr) return;
      addresses[uid] = address;
      if (offsets != nullptr) addresses[kOffsetsOf + uid] = offsets;
    };
    for (const auto& [uid, address] :
         {std::pair(kQ, t.q), {kK, t.k}, {kV, t.v}, {kDq, t.d_q}, {kDk, t.d_k}, {kDv, t.d_v}})
      bind(uid, address, t.qkv_offsets);
    bind(kY, t.y, t.y_offsets);
    bind(kDy, t.d_y, t.y_offsets);
    bind(kQueryLengths, t.lengths, nullptr);
    bind(kKeyLengths, t.lengths, nullptr);
    if (const cudnnStatus_t status = fe::detail::set_stream(handle_, stream);
        status != CUDNN_STATUS_SUCCESS)
      return UnsupportedError(absl::StrCat("cuDNN: ", fe::detail::get_error_string(status)));
    return Catching([&] { return Check(graph_.execute(handle_, addresses, workspace)); });
  }

 private:
  // Takes the heuristic's first choice that builds. Timing them would make the bits depend on luck.
  absl::Status Compile(const SdpaGraph& wanted, int architecture, const std::string& properties) {
    graph_.set_sm_version(architecture);
    if (handle_ == nullptr) {
      const auto card = std::make_shared<fe::DeviceProperties>();
      RETURN_IF_ERROR(Check(card->deserialize({properties.begin(), properties.end()})));
      graph_.set_device_properties(card);
    }
    GraphWriter(wanted, graph_).Write();
    RETURN_IF_ERROR(Check(graph_.validate()));
    RETURN_IF_ERROR(Check(graph_.build_operation_graph(handle_)));
    RETURN_IF_ERROR(Check(graph_.create_execution_plans({fe::HeurMode_t::A})));
    if (wanted.deterministic)
      graph_.deselect_numeric_notes({fe::NumericalNote_t::NONDETERMINISTIC});
    RETURN_IF_ERROR(Check(graph_.check_support()));
    return Check(graph_.build_plans());
  }

  cudnnHandle_t handle_;
  fe::graph::Graph graph_;
};

absl::StatusOr<int> LoadCudnn() {
  // The worker's own search path comes before LD_LIBRARY_PATH, so that cannot name another cuDNN.
  const char* named = std::getenv("LOCKSTEP_CUDNN_LIBRARY");
  fe::cudnn_dlhandle = dlopen(named != nullptr && *named != 0 ? named : "libcudnn.so.9", RTLD_NOW);
  if (fe::cudnn_dlhandle == nullptr)
    return UnsupportedError(absl::StrCat("cuDNN cannot be loaded (", dlerror(), ")"));
  const int version = static_cast<int>(fe::detail::get_backend_version());
  if (version >= kOldestVersion) return version;
  return UnsupportedError(absl::StrCat("cuDNN is ", fe::detail::get_backend_version_string(),
                                       ", which is older than ",
                                       fe::detail::convert_version_to_str(kOldestVersion)));
}

}  // namespace

absl::StatusOr<int> CudnnVersion() {
  static const auto* const version = new absl::StatusOr<int>(LoadCudnn());
  return *version;
}

absl::StatusOr<const Sdpa*> Sdpa::ForGpu(const SdpaGraph& graph, int gpu, int architecture) {
  struct Kept {
    cudnnHandle_t handle = nullptr;
    std::map<SdpaGraph, std::unique_ptr<Sdpa>> plans;
  };
  // The map is never destroyed, since at exit CUDA may already be gone.
  static auto& by_gpu = *new std::map<int, Kept>;

  RETURN_IF_ERROR(CudnnVersion().status());
  Kept& kept = by_gpu[gpu];
  if (kept.handle == nullptr) {
    cudnnHandle_t handle = nullptr;
    if (const cudnnStatus_t status = fe::detail::create_handle(&handle);
        status != CUDNN_STATUS_SUCCESS)
      return UnsupportedError(
          absl::StrCat("cuDNN cannot start: ", fe::detail::get_error_string(status)));
    kept.handle = handle;
  }
  std::unique_ptr<Sdpa>& plan = kept.plans[graph];
  if (plan == nullptr) {
    ASSIGN_OR_RETURN(plan, Plan::Build(graph, architecture, kept.handle, ""));
  }
  return plan.get();
}

absl::StatusOr<std::unique_ptr<Sdpa>> Sdpa::ForDescribedCard(const SdpaGraph& graph,
                                                             const std::string& properties,
                                                             int architecture) {
  RETURN_IF_ERROR(CudnnVersion().status());
  return Plan::Build(graph, architecture, nullptr, properties);
}

}  // namespace lockstep::cuda
