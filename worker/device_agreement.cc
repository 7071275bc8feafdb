#include "worker/device_agreement.h"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <map>
#include <numeric>
#include <ranges>
#include <set>

#include "absl/functional/function_ref.h"
#include "base/error.h"
#include "base/status_macros.h"
#include "job/job_file.h"
#include "job/resized.h"
#include "job/resolve.h"
#include "models/family.h"
#include "worker/agreement_wire.h"
#include "worker/inventory.h"
#include "worker/trainer.h"

namespace lockstep {
namespace {

// Publishes `own` under the topic, and returns what rank 0 made of all ranks' entries.
absl::StatusOr<std::string> AskFirstRank(
    const v1::Assignment& assignment, const std::string& topic, const std::string& own,
    Rendezvous& rendezvous,
    absl::FunctionRef<absl::StatusOr<std::string>(const std::vector<std::string>&)> decide) {
  rendezvous.Publish(absl::StrCat(topic, "/", assignment.rank()), own);
  if (assignment.rank() == 0) {
    std::vector<std::string> entries(
        WorldSize(WithReplicas(assignment.job().spec().parallel(), assignment.data())));
    for (size_t rank = 0; rank < entries.size(); ++rank) {
      ASSIGN_OR_RETURN(entries[rank], rendezvous.Await(absl::StrCat(topic, "/", rank)));
    }
    ASSIGN_OR_RETURN(const std::string answer, decide(entries));
    rendezvous.Publish(topic + "/consensus", answer);
  }
  return rendezvous.Await(topic + "/consensus");
}

v1::DeviceOffer ToMessage(const Offer& offer) {
  v1::DeviceOffer message;
  message.set_cpu_memory_bytes(offer.cpu_memory_bytes);
  for (const cuda::Card& card : offer.cards) {
    v1::DeviceOffer::Card& offered = *message.add_cards();
    offered.set_uuid(card.uuid);
    offered.set_architecture(card.architecture);
    offered.set_memory_bytes(card.memory_bytes);
    offered.set_held(card.held);
  }
  if (const char* host = std::getenv("NCCL_HOSTID")) message.set_nccl_host(host);
  return message;
}

// Returns for each rank the index in its offer of the first GPU that no other has taken, or 0 if
// all are. Workers in containers of their own may see the same GPUs, and each believe itself the
// first. Those that already hold a GPU choose first, and then those with the least choice.
std::vector<int> ShareOutGpus(const std::vector<v1::DeviceOffer>& offers) {
  std::vector<int> ranks(offers.size()), places(offers.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::ranges::stable_sort(ranks, {}, [&](int rank) {
    return std::pair(!offers[rank].cards(0).held(), offers[rank].cards_size());
  });
  std::set<std::string> taken;
  for (const int rank : ranks) {
    const auto& cards = offers[rank].cards();
    const auto free =
        std::ranges::find_if(cards, [&](const auto& card) { return !taken.contains(card.uuid()); });
    if (free != cards.end()) places[rank] = static_cast<int>(free - cards.begin());
    taken.insert(cards[places[rank]].uuid());
  }
  return places;
}

// Returns why attention must be chunked, or nothing if fused attention is to be tried. `job` has
// the micro-batch that would go with fused attention.
std::string WhyChunked(const v1::Assignment& assignment, const v1::ResolvedJob& job,
                       const Hardware& fused, int64_t memory) {
  if (fused.fused->architecture == 0) return "a worker is of a release that has no other";
  const Workload workload = Trainer::Plan(job, 0, /*on_host=*/false).workload;
  std::string obstacle = cuda::FusedLayout::For(workload, *fused.fused).Obstacle();
  if (!obstacle.empty() || job.spec().attention() == v1::ATTENTION_FUSED) return obstacle;
  if (job.first_gpu_arithmetic() || assignment.gpu_choices().attention() == v1::ATTENTION_CHUNKED)
    return "the run's steps so far had that, and attention is not set to fused";
  const auto needs = [&](const Hardware& hardware) {
    return hardware.Needs(FullestRank(job, hardware).bytes);
  };
  if (needs(fused) > memory && needs({.gpu = true}) < needs(fused))
    return "cuDNN's workspace does not fit";
  return "";
}

// Chooses the micro-batch for each kind of attention, and whether fused attention is to be tried.
void FitMemory(const v1::Assignment& assignment, int64_t memory, v1::DevicePlan& plan) {
  const auto fitted = [&](const Hardware& hardware) {
    v1::ResolvedJob job = assignment.job();
    job.mutable_spec()->mutable_batch()->set_micro(WantedMicroOnGpus(assignment));
    FitMicroBatch(job, hardware, memory);
    return job;
  };
  plan.set_micro(fitted({.gpu = true}).spec().batch().micro());
  const v1::JobSpec& spec = assignment.job().spec();
  if (spec.attention() == v1::ATTENTION_CHUNKED) return;
  const Hardware fused = {.gpu = true, .fused = {{IsDeterministic(spec), plan.architecture()}}};
  const v1::ResolvedJob job = fitted(fused);
  plan.set_why_chunked(WhyChunked(assignment, job, fused, memory));
  plan.set_fused_micro(plan.why_chunked().empty() ? job.spec().batch().micro() : 0);
}

// cuBLASLt can compute a GELU as it stores a GEMM's result. On cards other than Hopper and sm_10x,
// that is reported to be slower than a kernel of its own.
bool TriesGeluEpilogues(const v1::Assignment& assignment, int architecture) {
  const v1::ResolvedJob& job = assignment.job();
  const auto uses_gelu = [](const BlockConfig& block) {
    return block.mlp.activation == MlpConfig::kGelu;
  };
  return std::ranges::any_of(ArchitectureOf(job.model()).blocks, uses_gelu) &&
         job.spec().precision() != v1::PRECISION_FP32 && job.spec().gelu() == v1::GELU_AUTO &&
         !job.first_gpu_arithmetic() && !assignment.gpu_choices().separate_gelu() &&
         (architecture / 10 == 9 || architecture / 10 == 10);
}

v1::DevicePlan DecideForGpus(const v1::Assignment& assignment,
                             const std::vector<v1::DeviceOffer>& offers) {
  v1::DevicePlan plan;
  const std::vector<int> places = ShareOutGpus(offers);
  plan.mutable_cards()->Assign(places.begin(), places.end());

  std::map<std::string, int> sharers;
  // NCCL tells two ranks on one GPU by their host's name, which NCCL_HOSTID overrides.
  std::set<std::pair<std::string, std::string>> known_to_nccl;
  int64_t memory = std::numeric_limits<int64_t>::max();
  int architecture = std::numeric_limits<int>::max();
  for (size_t rank = 0; rank < offers.size(); ++rank) {
    const v1::DeviceOffer::Card& card = offers[rank].cards(places[rank]);
    if (!known_to_nccl.emplace(card.uuid(), offers[rank].nccl_host()).second) plan.set_staged(true);
    memory = std::min(memory, card.memory_bytes() / ++sharers[card.uuid()]);
    architecture = std::min(architecture, card.architecture());
  }

  plan.set_architecture(architecture);
  plan.set_most_sharers(std::ranges::max(std::views::values(sharers)));
  plan.set_tries_gelu_epilogues(TriesGeluEpilogues(assignment, architecture));
  const v1::ResolvedJob& job = assignment.job();
  plan.set_fits_free_memory(architecture > 0 && job.micro_is_auto() &&
                            !job.first_gpu_arithmetic() && assignment.gpu_choices().micro() == 0);
  FitMemory(assignment, memory, plan);
  return plan;
}

absl::StatusOr<v1::DevicePlan> Decide(const v1::Assignment& assignment, const Offer& own,
                                      const std::vector<std::string>& entries) {
  std::vector<v1::DeviceOffer> offers;
  for (const std::string& entry : entries) {
    offers.push_back(DecodeOffer(entry));
    if (offers.back().cards().empty() != own.cards.empty()) {
      return BadInput("device is auto, and only one of ranks 0 and ", offers.size() - 1,
                      " has a usable GPU. Set device to cuda to see why, or to cpu.");
    }
  }
  if (!own.cards.empty()) return DecideForGpus(assignment, offers);
  const auto poorest = std::ranges::min_element(offers, {}, &v1::DeviceOffer::cpu_memory_bytes);
  v1::ResolvedJob job = assignment.job();
  FitMicroBatch(job, {.threads = own.cpu_threads}, poorest->cpu_memory_bytes());
  v1::DevicePlan plan;
  plan.set_micro(job.spec().batch().micro());
  return plan;
}

}  // namespace

int WantedMicroOnGpus(const v1::Assignment& assignment) {
  const v1::JobSpec& spec = assignment.job().spec();
  if (!assignment.job().micro_is_auto()) return spec.batch().micro();
  const int kept = assignment.gpu_choices().micro();
  return kept > 0
             ? kept
             : LargestAutoMicroBatch(spec, /*on_gpu=*/!assignment.job().first_gpu_arithmetic());
}

v1::ResolvedJob JobOfRanks(const v1::Assignment& assignment, int micro) {
  v1::ResolvedJob job = assignment.job();
  job.mutable_spec()->mutable_batch()->set_micro(micro);
  return Resized(std::move(job), assignment.data());
}

absl::StatusOr<v1::DevicePlan> Agree(const v1::Assignment& assignment, const Offer& offer,
                                     Rendezvous& rendezvous) {
  const auto decide = [&](const std::vector<std::string>& entries) -> absl::StatusOr<std::string> {
    ASSIGN_OR_RETURN(const v1::DevicePlan decided, Decide(assignment, offer, entries));
    return Encode(decided);
  };
  ASSIGN_OR_RETURN(
      const std::string entry,
      AskFirstRank(assignment, "device", Encode(ToMessage(offer)), rendezvous, decide));
  return DecodePlan(entry);
}

absl::StatusOr<v1::DevicePlan> FitFreeMemory(const v1::Assignment& assignment, v1::DevicePlan plan,
                                             const cuda::Gpu& gpu, Rendezvous& rendezvous) {
  if (!plan.fits_free_memory()) return plan;
  ASSIGN_OR_RETURN(const int64_t free, gpu.FreeMemoryBytes());
  v1::FreeMemory own;
  own.set_bytes(free);
  const auto decide = [&](const std::vector<std::string>& entries) {
    int64_t least = free;
    for (const std::string& entry : entries) {
      v1::FreeMemory other;
      other.ParseFromString(entry);
      least = std::min(least, other.bytes());
    }
    FitMemory(assignment, least / plan.most_sharers(), plan);
    return Encode(plan);
  };
  ASSIGN_OR_RETURN(
      const std::string entry,
      AskFirstRank(assignment, "free-memory", own.SerializeAsString(), rendezvous, decide));
  return DecodePlan(entry);
}

absl::StatusOr<v1::Obstacles> FirstObstacles(const v1::Assignment& assignment,
                                             const v1::Obstacles& own, Rendezvous& rendezvous) {
  const auto decide = [](const std::vector<std::string>& entries) {
    v1::Obstacles first;
    for (size_t rank = entries.size(); rank-- > 0;) {
      v1::Obstacles one;
      one.ParseFromString(entries[rank]);
      if (!one.attention().empty())
        first.set_attention(absl::StrCat("on rank ", rank, " ", one.attention()));
      if (!one.gelu().empty()) first.set_gelu(absl::StrCat("on rank ", rank, " ", one.gelu()));
    }
    return first.SerializeAsString();
  };
  ASSIGN_OR_RETURN(
      const std::string entry,
      AskFirstRank(assignment, "obstacles", own.SerializeAsString(), rendezvous, decide));
  v1::Obstacles first;
  first.ParseFromString(entry);
  return first;
}

}  // namespace lockstep
