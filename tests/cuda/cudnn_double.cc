// A stand-in for cuDNN's backend API, under the real front end. Its one engine is cudnn_graph.h.
//
// DOUBLE_CUDNN injects a fault, on every GPU or only on number DOUBLE_CUDNN_GPU:
//   absent, old        it cannot be loaded, or is of version 9.10
//   refuses, greedy    it has no plan, or one that wants more workspace than the real library does
//   balks              it has a plan that it will not run
//   wrong, unsteady    a backward pass flips the sign of one row of each result, or one bit in turn
//   hides              a backward pass stores 0 for what is not finite
#include <dlfcn.h>

#include <algorithm>
#include <ranges>
#include <string_view>

#include "tests/cuda/cudnn_graph.h"

using namespace lockstep::doubles;  // NOLINT(google-build-using-namespace)

struct cudnnContext {
  cudaStream_t stream = nullptr;
};

namespace {

bool SceneIs(std::string_view scene) {
  return SettingIs("DOUBLE_CUDNN", scene) &&
         Setting("DOUBLE_CUDNN_GPU", ProcessGpu()) == ProcessGpu();
}

int Architecture() { return static_cast<int>(Setting("DOUBLE_ARCHITECTURE", 90)); }

// What a handle to a descriptor points at. A finalized plan also has its graph.
struct Object : Descriptor {
  std::shared_ptr<const Graph> graph;
};

size_t SizeOf(cudnnBackendAttributeType_t type) {
  if (type == CUDNN_TYPE_BOOLEAN || type == CUDNN_TYPE_CHAR) return 1;
  const bool wide = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_DOUBLE ||
                    type == CUDNN_TYPE_VOID_PTR || type == CUDNN_TYPE_HANDLE;
  return wide ? 8 : 4;
}

template <typename T>
void SetNumber(Descriptor& descriptor, cudnnBackendAttributeName_t name, T value) {
  const auto* bytes = reinterpret_cast<const char*>(&value);
  descriptor.attributes[name] = {1, {bytes, bytes + sizeof value}};
}

void SetChild(Descriptor& descriptor, cudnnBackendAttributeName_t name, const Descriptor& child) {
  descriptor.attributes[name] = {.count = 1, .children = {std::make_shared<Descriptor>(child)}};
}

void Configure(Descriptor& configuration) {
  const Graph graph(
      configuration.Child(CUDNN_ATTR_ENGINECFG_ENGINE).Child(CUDNN_ATTR_ENGINE_OPERATION_GRAPH));
  SetNumber(configuration, CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE,
            graph.WorkspaceBytes(Architecture()) + (SceneIs("greedy") ? 1 << 30 : 0));
  SetNumber(configuration, CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED, int32_t{0});
}

void ListEngines(Descriptor& heuristics) {
  if (SceneIs("refuses")) return;
  Descriptor engine = {CUDNN_BACKEND_ENGINE_DESCRIPTOR, /*finalized=*/true};
  SetChild(engine, CUDNN_ATTR_ENGINE_OPERATION_GRAPH,
           heuristics.Child(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH));
  SetNumber(engine, CUDNN_ATTR_ENGINE_GLOBAL_INDEX, int64_t{0});
  if (Graph(engine.Child(CUDNN_ATTR_ENGINE_OPERATION_GRAPH)).UsesAtomics())
    SetNumber(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC);
  Descriptor configuration = {CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, /*finalized=*/true};
  SetChild(configuration, CUDNN_ATTR_ENGINECFG_ENGINE, engine);
  Configure(configuration);
  SetChild(heuristics, CUDNN_ATTR_ENGINEHEUR_RESULTS, configuration);
}

void BuildPlan(Object& plan) {
  Trace("plan");
  const Descriptor& configuration = plan.Child(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
  plan.graph = std::make_shared<Graph>(
      configuration.Child(CUDNN_ATTR_ENGINECFG_ENGINE).Child(CUDNN_ATTR_ENGINE_OPERATION_GRAPH));
  plan.attributes[CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE] =
      configuration.At(CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE);
}

// Changes the 16-bit results of a backward pass, as DOUBLE_CUDNN asks.
void Tamper(const Graph& graph, const Addresses& addresses) {
  if (!graph.IsBackward()) return;
  static int calls = 0;
  ++calls;
  for (const int64_t id : std::views::keys(graph.nodes)) {
    const GraphTensor& tensor = graph.tensors.at(id);
    if (tensor.is_virtual || tensor.element_bytes() != 2) continue;
    auto* data = static_cast<uint16_t*>(addresses.at(id));
    if (SceneIs("unsteady")) data[tensor.strides[2]] ^= calls / 2 % 2;
    for (int64_t col = 0; SceneIs("wrong") && col < tensor.dimensions[3]; ++col)
      data[tensor.strides[2] + col] ^= 0x8000;
    const uint16_t infinity = tensor.type == CUDNN_DATA_HALF ? 0x7C00 : 0x7F80;
    const int64_t extent = (tensor.dimensions[0] * tensor.dimensions[2] - 1) * tensor.strides[2] +
                           tensor.dimensions[1] * tensor.strides[1];
    for (int64_t i = 0; SceneIs("hides") && i < extent; ++i)
      data[i] = (data[i] & infinity) == infinity ? 0 : data[i];
  }
}

}  // namespace

// The linker sends the program's calls of dlopen here, and exports the functions below.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" void* __real_dlopen(const char* file, int mode);
extern "C" void* __wrap_dlopen(const char* file, int mode) {
  Require(std::string_view(file) == "libcudnn.so.9",
          "cuDNN is the only library that is loaded at run time");
  return __real_dlopen(SceneIs("absent") ? "libcudnn-absent.so" : nullptr, mode);
}
// NOLINTEND(bugprone-reserved-identifier)

size_t cudnnGetVersion() { return SceneIs("old") ? 91002 : CUDNN_VERSION; }
const char* cudnnGetErrorString(cudnnStatus_t) { return "an error from the test double"; }
void cudnnGetLastErrorString(char* message, size_t) { *message = 0; }

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  UseThreadsGpu();
  Trace("allocate");
  *handle = new cudnnContext;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) {
  *stream = handle->stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t kind,
                                           cudnnBackendDescriptor_t* descriptor) {
  *descriptor = new Object{{kind}};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  delete static_cast<Object*>(descriptor);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void* values) {
  Object& object = *static_cast<Object*>(descriptor);
  Require(!object.finalized, "a finalized descriptor is not changed");
  if (type != CUDNN_TYPE_BACKEND_DESCRIPTOR) {
    const auto* bytes = static_cast<const char*>(values);
    object.attributes[name] = {count, {bytes, bytes + count * SizeOf(type)}};
    return CUDNN_STATUS_SUCCESS;
  }
  Descriptor::Attribute& attribute = object.attributes[name] = {count};
  for (int64_t i = 0; i < count; ++i)
    attribute.children.push_back(
        std::make_shared<Descriptor>(*static_cast<const Object* const*>(values)[i]));
  return CUDNN_STATUS_SUCCESS;
}

// An attribute that was never set is an empty list.
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room,
                                       int64_t* count, void* values) {
  const Object& object = *static_cast<Object*>(descriptor);
  const Descriptor::Attribute attribute =
      object.Has(name) ? object.At(name) : Descriptor::Attribute();
  if (count != nullptr) *count = attribute.count;
  const int64_t given = values == nullptr ? 0 : std::min(room, attribute.count);
  if (type != CUDNN_TYPE_BACKEND_DESCRIPTOR) {
    std::copy_n(attribute.bytes.begin(), given * SizeOf(type), static_cast<char*>(values));
    return CUDNN_STATUS_SUCCESS;
  }
  for (int64_t i = 0; i < given; ++i) *static_cast<Object**>(values)[i] = {*attribute.children[i]};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
  Object& object = *static_cast<Object*>(descriptor);
  if (object.kind == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR) ListEngines(object);
  if (object.kind == CUDNN_BACKEND_ENGINECFG_DESCRIPTOR) Configure(object);
  if (object.kind == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) BuildPlan(object);
  object.finalized = true;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t variant_pack) {
  UseThreadsGpu();
  if (SceneIs("balks")) return CUDNN_STATUS_NOT_SUPPORTED;
  const std::shared_ptr<const Graph> graph = static_cast<Object*>(plan)->graph;
  const Object& pack = *static_cast<Object*>(variant_pack);
  const std::vector<int64_t> ids = pack.List<int64_t>(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  const std::vector<void*> pointers = pack.List<void*>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
  Addresses addresses;
  for (size_t i = 0; i < ids.size(); ++i) addresses[ids[i]] = pointers.at(i);
  void* const workspace = pack.Get<void*>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE);
  const int64_t workspace_bytes = graph->WorkspaceBytes(Architecture());
  Require(IsDeviceMemory(workspace, workspace_bytes),
          "the workspace is device memory, as large as the plan says");

  const char* name = graph->IsBackward() ? "cudnn-backward" : "cudnn-forward";
  const cudaError_t error = Enqueue(handle->stream, name, [=, compute = graph->Bind(addresses)] {
    if (IsCounting()) {
      std::ranges::for_each(graph->Launches(Architecture()), Count);
      return true;
    }
    // Spoils the workspace, in case anything else lives there.
    std::memset(workspace, 0xFF, workspace_bytes);
    compute();
    if (std::getenv("DOUBLE_CUDNN") != nullptr) Tamper(*graph, addresses);
    return true;
  });
  return error == cudaSuccess ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_EXECUTION_FAILED;
}
