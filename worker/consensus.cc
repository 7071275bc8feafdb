#include "worker/consensus.h"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <map>
#include <numeric>
#include <set>
#include <sstream>

#include "absl/functional/function_ref.h"
#include "base/exit_code.h"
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

// Sets the plan's fused_micro, or says why attention stays chunked. `job` has the wanted
// micro-batch.
void PlanAttention(const v1::Assignment& assignment, v1::ResolvedJob job, int architecture,
                   int64_t memory, v1::GpuPlan& plan) {
  const v1::Attention asked = job.spec().attention();
  if (asked == v1::ATTENTION_CHUNKED) return;
  const Hardware fused = {.gpu = true, .fused = {{IsDeterministic(job.spec()), architecture}}};
  FitMicroBatch(job, fused, memory);
  const auto needs = [&](const Hardware& hardware) {
    return hardware.Needs(FullestRank(job, hardware).bytes);
  };
  const std::string obstacle =
      cuda::FusedLayout::For(Trainer::Plan(job, 0, /*on_host=*/false).second, *fused.fused)
          .Obstacle();
  if (architecture == 0) {
    plan.set_why_chunked("a worker is of a release that has no other");
  } else if (!obstacle.empty()) {
    plan.set_why_chunked(obstacle);
  } else if (asked == v1::ATTENTION_AUTO &&
             assignment.gpu_choices().attention() == v1::ATTENTION_CHUNKED) {
    plan.set_why_chunked("the run's steps so far had that, and attention is not set to fused");
  } else if (asked == v1::ATTENTION_AUTO && needs(fused) > memory &&
             needs({.gpu = true}) < needs(fused)) {
    plan.set_why_chunked("cuDNN's workspace does not fit");
  } else {
    plan.set_fused_micro(job.spec().batch().micro());
  }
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

  v1::ResolvedJob job = assignment.job();
  job.mutable_spec()->mutable_batch()->set_micro(WantedMicroOnGpus(assignment));
  PlanAttention(assignment, job, architecture, memory, consensus.gpus);
  FitMicroBatch(job, {.gpu = true}, memory);
  consensus.micro = job.spec().batch().micro();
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
  return kept > 0 ? kept : LargestAutoMicroBatch(spec, /*on_gpu=*/true);
}

absl::StatusOr<Consensus> Agree(const v1::Assignment& assignment, const Offer& offer,
                                Rendezvous& rendezvous) {
  const auto decide = [&](const std::vector<std::string>& entries) -> absl::StatusOr<std::string> {
    ASSIGN_OR_RETURN(const Consensus decided, Decide(assignment, offer, entries));
    return WriteEntry(decided.staged ? 1 : 0, decided.micro, decided.gpus);
  };
  ASSIGN_OR_RETURN(const std::string entry,
                   AskFirstRank(assignment, "device", Describe(offer), rendezvous, decide));
  Consensus consensus;
  ReadEntry(entry, consensus.staged, consensus.micro, consensus.gpus);
  return consensus;
}

absl::StatusOr<std::string> FirstObstacle(const v1::Assignment& assignment, const std::string& own,
                                          Rendezvous& rendezvous) {
  return AskFirstRank(assignment, "attention", own, rendezvous,
                      [](const std::vector<std::string>& entries) {
                        for (size_t rank = 0; rank < entries.size(); ++rank) {
                          if (!entries[rank].empty())
                            return absl::StrCat("on rank ", rank, " ", entries[rank]);
                        }
                        return std::string();
                      });
}

}  // namespace lockstep
