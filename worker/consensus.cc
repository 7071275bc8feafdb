#include "worker/consensus.h"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <map>
#include <numeric>
#include <ranges>
#include <set>
#include <sstream>

#include "absl/functional/function_ref.h"
#include "absl/strings/numbers.h"
#include "base/error.h"
#include "base/status_macros.h"
#include "job/job_file.h"
#include "job/resolve.h"
#include "worker/inventory.h"
#include "worker/trainer.h"

namespace lockstep {
namespace {

constexpr char kCpu[] = "cpu";

// Publishes `own` under the topic, and returns what rank 0 made of all ranks' entries.
absl::StatusOr<std::string> AskFirstRank(
    const v1::Assignment& assignment, const std::string& topic, const std::string& own,
    Rendezvous& rendezvous,
    absl::FunctionRef<absl::StatusOr<std::string>(const std::vector<std::string>&)> decide) {
  rendezvous.Publish(absl::StrCat(topic, "/", assignment.rank()), own);
  if (assignment.rank() == 0) {
    std::vector<std::string> entries(WorldSize(assignment.job().spec().parallel()));
    for (size_t rank = 0; rank < entries.size(); ++rank) {
      ASSIGN_OR_RETURN(entries[rank], rendezvous.Await(absl::StrCat(topic, "/", rank)));
    }
    ASSIGN_OR_RETURN(const std::string answer, decide(entries));
    rendezvous.Publish(topic + "/consensus", answer);
  }
  return rendezvous.Await(topic + "/consensus");
}

// An entry is a line of two words and then a message. Workers of every release read the line, so
// they can share a generation during an upgrade. One from before fused attention has no message.
std::string WriteEntry(const auto& first, const auto& second,
                       const google::protobuf::Message& more) {
  return absl::StrCat(first, " ", second, "\n", more.SerializeAsString());
}

void ReadEntry(const std::string& entry, auto& first, auto& second,
               google::protobuf::Message& more) {
  std::istringstream(entry) >> first >> second;
  if (const size_t end = entry.find('\n'); end != std::string::npos)
    more.ParseFromString(entry.substr(end + 1));
}

std::string Describe(const Offer& offer) {
  v1::GpuOffer gpus;
  if (offer.cards.empty()) return WriteEntry(kCpu, offer.cpu_memory_bytes, gpus);
  for (const cuda::Card& card : offer.cards) {
    v1::GpuOffer::Card& offered = *gpus.add_cards();
    offered.set_uuid(card.uuid);
    offered.set_architecture(card.architecture);
    offered.set_memory_bytes(card.memory_bytes);
    offered.set_held(card.held);
  }
  if (const char* host = std::getenv("NCCL_HOSTID")) gpus.set_nccl_host(host);
  return WriteEntry(offer.cards.front().uuid, offer.cards.front().memory_bytes, gpus);
}

// For each rank, the place in its offer of the first GPU that no other has taken, or 0 if all are.
// Workers in containers of their own may see the same GPUs, and each believe itself the first.
// Those that already hold a GPU choose first, and then those with the least choice.
std::vector<int> ShareOutGpus(const std::vector<v1::GpuOffer>& offers) {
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

// Empty if fused attention is to be tried. `job` has the micro-batch that would go with it.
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
void FitMemory(const v1::Assignment& assignment, int64_t memory, Consensus& consensus) {
  v1::GpuPlan& plan = consensus.gpus;
  const auto fitted = [&](const Hardware& hardware) {
    v1::ResolvedJob job = assignment.job();
    job.mutable_spec()->mutable_batch()->set_micro(WantedMicroOnGpus(assignment));
    FitMicroBatch(job, hardware, memory);
    return job;
  };
  consensus.micro = fitted({.gpu = true}).spec().batch().micro();
  const v1::JobSpec& spec = assignment.job().spec();
  if (spec.attention() == v1::ATTENTION_CHUNKED) return;
  const Hardware fused = {.gpu = true, .fused = {{IsDeterministic(spec), plan.architecture()}}};
  const v1::ResolvedJob job = fitted(fused);
  plan.set_why_chunked(WhyChunked(assignment, job, fused, memory));
  plan.set_fused_micro(plan.why_chunked().empty() ? job.spec().batch().micro() : 0);
}

// On other cards than Hopper and sm_10x, the epilogues are reported to be slower than a kernel.
bool TriesGeluEpilogues(const v1::Assignment& assignment, int architecture) {
  const v1::ResolvedJob& job = assignment.job();
  return job.model().family() == v1::ModelConfig::FAMILY_GPT2 &&
         job.spec().precision() != v1::PRECISION_FP32 && job.spec().gelu() == v1::GELU_AUTO &&
         !job.first_gpu_arithmetic() && !assignment.gpu_choices().separate_gelu() &&
         (architecture / 10 == 9 || architecture / 10 == 10);
}

std::string Write(const Consensus& consensus) {
  return WriteEntry(consensus.staged ? 1 : 0, consensus.micro, consensus.gpus);
}

Consensus ReadConsensus(const std::string& entry) {
  Consensus consensus;
  ReadEntry(entry, consensus.staged, consensus.micro, consensus.gpus);
  return consensus;
}

Consensus DecideForGpus(const v1::Assignment& assignment, const std::vector<v1::GpuOffer>& offers) {
  Consensus consensus;
  const std::vector<int> places = ShareOutGpus(offers);
  consensus.gpus.mutable_cards()->Assign(places.begin(), places.end());

  std::map<std::string, int> sharers;
  // NCCL tells two ranks on one GPU by their host's name, which NCCL_HOSTID overrides.
  std::set<std::pair<std::string, std::string>> known_to_nccl;
  int64_t memory = std::numeric_limits<int64_t>::max();
  int architecture = std::numeric_limits<int>::max();
  for (size_t rank = 0; rank < offers.size(); ++rank) {
    const v1::GpuOffer::Card& card = offers[rank].cards(places[rank]);
    consensus.staged |= !known_to_nccl.emplace(card.uuid(), offers[rank].nccl_host()).second;
    memory = std::min(memory, card.memory_bytes() / ++sharers[card.uuid()]);
    architecture = std::min(architecture, card.architecture());
  }

  consensus.gpus.set_architecture(architecture);
  consensus.gpus.set_most_sharers(std::ranges::max(std::views::values(sharers)));
  consensus.gpus.set_tries_gelu_epilogues(TriesGeluEpilogues(assignment, architecture));
  const v1::ResolvedJob& job = assignment.job();
  consensus.gpus.set_fits_free_memory(architecture > 0 && job.micro_is_auto() &&
                                      !job.first_gpu_arithmetic() &&
                                      assignment.gpu_choices().micro() == 0);
  FitMemory(assignment, memory, consensus);
  return consensus;
}

absl::StatusOr<Consensus> Decide(const v1::Assignment& assignment, const Offer& own,
                                 const std::vector<std::string>& entries) {
  std::vector<v1::GpuOffer> offers(entries.size());
  int64_t least_memory = std::numeric_limits<int64_t>::max();
  for (size_t rank = 0; rank < entries.size(); ++rank) {
    std::string device;
    int64_t memory = 0;
    ReadEntry(entries[rank], device, memory, offers[rank]);
    if ((device == kCpu) != own.cards.empty()) {
      return BadInput("device is auto, and only one of ranks 0 and ", rank,
                      " has a usable GPU. Set device to cuda to see why, or to cpu.");
    }
    least_memory = std::min(least_memory, memory);
    if (!offers[rank].cards().empty()) continue;
    v1::GpuOffer::Card& only = *offers[rank].add_cards();
    only.set_uuid(device);
    only.set_memory_bytes(memory);
    only.set_held(true);
  }
  if (!own.cards.empty()) return DecideForGpus(assignment, offers);
  v1::ResolvedJob job = assignment.job();
  FitMicroBatch(job, {.threads = own.cpu_threads}, least_memory);
  return Consensus{.micro = job.spec().batch().micro()};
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

absl::StatusOr<Consensus> Agree(const v1::Assignment& assignment, const Offer& offer,
                                Rendezvous& rendezvous) {
  const auto decide = [&](const std::vector<std::string>& entries) -> absl::StatusOr<std::string> {
    ASSIGN_OR_RETURN(const Consensus decided, Decide(assignment, offer, entries));
    return Write(decided);
  };
  ASSIGN_OR_RETURN(const std::string entry,
                   AskFirstRank(assignment, "device", Describe(offer), rendezvous, decide));
  return ReadConsensus(entry);
}

absl::StatusOr<Consensus> FitFreeMemory(const v1::Assignment& assignment, Consensus consensus,
                                        const cuda::Gpu& gpu, Rendezvous& rendezvous) {
  if (!consensus.gpus.fits_free_memory()) return consensus;
  ASSIGN_OR_RETURN(const int64_t free, gpu.FreeMemoryBytes());
  const auto decide = [&](const std::vector<std::string>& entries) {
    int64_t least = free;
    for (const std::string& entry : entries) {
      if (int64_t bytes = 0; absl::SimpleAtoi(entry, &bytes)) least = std::min(least, bytes);
    }
    FitMemory(assignment, least / consensus.gpus.most_sharers(), consensus);
    return Write(consensus);
  };
  ASSIGN_OR_RETURN(const std::string entry,
                   AskFirstRank(assignment, "free-memory", absl::StrCat(free), rendezvous, decide));
  return ReadConsensus(entry);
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
