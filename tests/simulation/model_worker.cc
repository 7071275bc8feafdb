#include "tests/simulation/model_worker.h"

#include <bit>

#include "base/random.h"
#include "base/testing.h"
#include "job/layout.h"

namespace lockstep::simulation {

void Weights::Apply(const v1::Decision& decision) {
  EXPECT_EQ(decision.adam_count(), ++updates) << "an update was lost or applied twice";
  EXPECT_GT(decision.step(), std::exchange(last_step, decision.step()));
  for (const double input :
       {decision.loss_scale(), decision.clip_coefficient(), decision.learning_rate()})
    hash = RandomKey(hash).Bits(std::bit_cast<uint64_t>(input));
}

ModelWorker::ModelWorker(World& world, uint64_t incarnation)
    : world_(world), host_(1, static_cast<char>('a' + incarnation % 3)), conversation_([&] {
        v1::Join identity;
        identity.set_incarnation(incarnation);
        identity.set_host(host_);
        identity.set_takes_checkups(true);
        return identity;
      }()) {}

std::vector<v1::WorkerMessage> ModelWorker::Work() {
  if (conversation_.dismissed()) CloseSockets();
  if (phase_ == Phase::kIdle) {
    if (std::optional<v1::Assignment> assignment = conversation_.TakeAssignment()) {
      Begin(*std::move(assignment));
    } else if (const std::optional<v1::Checkup> checkup = conversation_.TakeCheckup()) {
      TakeCheckup(*checkup);
    }
  } else if (writing_ && world_.OneIn(4)) {
    FinishShard();
  } else if (phase_ == Phase::kComputing) {
    Compute();
  } else if (const std::optional<v1::CoordinatorMessage> answer = conversation_.TakeAnswer()) {
    Take(*answer);
  }
  for (v1::WorkerMessage& message : said_) message = conversation_.Say(std::move(message));
  return std::exchange(said_, {});
}

void ModelWorker::Hear(const v1::CoordinatorMessage& message) {
  conversation_.Hear(message);
  if (!message.has_survey()) return;
  v1::SurveyResult& result = *Say().mutable_survey();
  result.set_number(message.survey().number());
  for (int i = 0; i < message.survey().beacons_size(); ++i) {
    const std::string& peer = message.survey().beacons(i).address();
    if (peer != host_ && (peer == world_.cut_off || host_ == world_.cut_off))
      result.add_unreachable(i);
  }
}

void ModelWorker::TakeCheckup(const v1::Checkup& checkup) {
  v1::CheckupResult& result = *Say().mutable_checkup();
  result.set_number(checkup.number());
  if (world_.Fault(20)) return result.mutable_failed()->set_message("EIO");
  result.set_probe(1);
  result.mutable_passed()->set_address(host_);
  result.mutable_passed()->set_carries_collectives(true);
}

void ModelWorker::Begin(v1::Assignment assignment) {
  generation().hosts.insert(host_);
  assignment_ = std::move(assignment);
  // Unless the assignment fixes the micro-batch, each generation chooses a different one.
  micro_ = assignment_.gpu_choices().micro();
  if (micro_ == 0) micro_ = static_cast<int>(conversation_.generation());
  EXPECT_TRUE(generation().rounds.emplace(assignment_.rank(), 0).second)
      << "two workers hold one rank";
  Say().mutable_publish()->set_key(absl::StrCat(assignment_.rank()));
  Say().mutable_lookup()->set_key(
      absl::StrCat((assignment_.rank() + 1) % WorldSize(assignment_.job().spec().parallel())));
  phase_ = Phase::kListening;
}

void ModelWorker::Take(const v1::CoordinatorMessage& answer) {
  if (answer.has_entry()) return Load();
  if (answer.has_order()) return Obey(answer.order());
  Decide(answer.decision());
  Obey(answer.decision());
  if (!answer.decision().has_next()) SayReady().set_round(answer.decision().round());
}

void ModelWorker::Load() {
  weights_ = {};
  if (!assignment_.checkpoint().empty()) {
    if (world_.Fault(10)) {
      ++world_.stale_views;
      return Fail(v1::Failure::KIND_DAMAGED_CHECKPOINT);
    }
    // The run may have pruned the checkpoint of a generation that is over.
    if (conversation_.generation() < world_.record.stored().membership.generation() &&
        !world_.shards.contains(assignment_.checkpoint()))
      return Fail(v1::Failure::KIND_DAMAGED_CHECKPOINT);
    const std::map<int, Weights>& shards = world_.shards[assignment_.checkpoint()];
    ASSERT_EQ(std::ssize(shards), WorldSize(assignment_.job().spec().parallel()))
        << "the checkpoint is not whole";
    weights_ = shards.at(assignment_.rank());
    EXPECT_EQ(weights_, shards.at(0));
  }
  SayReady();
}

v1::Ready& ModelWorker::SayReady() {
  v1::Ready& ready = *Say().mutable_ready();
  ready.mutable_gpu_choices()->set_micro(micro_);
  return ready;
}

void ModelWorker::Decide(const v1::Decision& decision) {
  const std::string heard = decision.SerializeAsString();
  EXPECT_TRUE(generation().decisions.emplace(decision.round(), heard).first->second == heard)
      << "two ranks acted differently on step " << decision.step();
  EXPECT_EQ(decision.step(), order_.step());
  if (world_.micro == 0) world_.micro = micro_;
  EXPECT_EQ(micro_, world_.micro) << "the run did not keep its micro-batch";
  if (decision.apply()) weights_.Apply(decision);
}

template <typename Orders>
void ModelWorker::Obey(const Orders& orders) {
  if (orders.has_checkpoint()) {
    if (writing_) FinishShard();
    writing_.emplace(orders.checkpoint(), weights_);
  }
  if (!orders.has_next()) return;
  order_ = orders.next();
  generation().rounds[assignment_.rank()] = order_.round();
  phase_ = Phase::kComputing;
}

void ModelWorker::Compute() {
  if (world_.Fault(300)) return Fail(v1::Failure::KIND_OWN);
  if (world_.bad_host && world_.Fault(100)) {
    world_.bad_host = false;
    return Fail(v1::Failure::KIND_HOST);
  }
  if (world_.lost_mount && world_.Fault(100)) {
    world_.lost_mount = false;
    return Fail(v1::Failure::KIND_OWN, /*lasting=*/true);
  }
  if (generation().broken) return Fail(v1::Failure::KIND_PEER_LOST);
  if (generation().hosts.size() > 1 && generation().hosts.contains(world_.cut_off)) return;
  for (const auto& [rank, round] : generation().rounds) {
    if (round < order_.round()) return;
  }
  const uint64_t bits = RandomKey(weights_.hash).Bits(order_.step() * 8 + assignment_.rank());
  v1::Vote& vote = *Say().mutable_vote();
  vote.set_step(order_.step());
  vote.set_round(order_.round());
  vote.set_loss_scale(order_.loss_scale());
  vote.set_tokens(1);
  vote.set_loss_sum(static_cast<double>(bits >> 40) +
                    (world_.flaky_devices && world_.Fault(20) ? 1 : 0));
  vote.set_squared_norm(static_cast<double>(bits >> 50));
  if (order_.loss_scale() > static_cast<double>(4 + bits % 256))
    vote.add_nonfinite_before_reduction("w");
  phase_ = Phase::kListening;
}

void ModelWorker::FinishShard() {
  const auto [order, weights] = *std::exchange(writing_, std::nullopt);
  v1::ShardReport& report = *Say().mutable_shard();
  report.set_number(order.number());
  if (world_.Fault(20)) {
    report.set_lost_storage(world_.OneIn(2));
    return report.set_error("cannot write");
  }
  EXPECT_TRUE(world_.shards[order.folder()].emplace(assignment_.rank(), weights).second)
      << "a shard was overwritten";
  report.mutable_written();
}

void ModelWorker::Fail(v1::Failure::Kind kind, bool lasting) {
  v1::Failure& failure = *Say().mutable_failure();
  failure.set_kind(kind);
  failure.set_lasting(lasting);
  CloseSockets();
}

void ModelWorker::CloseSockets() {
  if (std::exchange(phase_, Phase::kIdle) != Phase::kIdle) generation().broken = true;
  writing_.reset();
}

}  // namespace lockstep::simulation
