#include "tests/simulation/model_worker.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/random.h"
#include "base/testing.h"
#include "job/job_version.h"

namespace lockstep::simulation {
namespace {

uint32_t ChecksumOf(const Weights& weights) {
  return static_cast<uint32_t>(RandomKey(weights.hash).Bits(weights.part));
}

}  // namespace

void Weights::Apply(const v1::Decision& decision) {
  EXPECT_EQ(decision.adam_count(), ++updates) << "an update was lost or applied twice";
  EXPECT_GT(decision.step(), std::exchange(last_step, decision.step()));
  damaged |= decision.learning_rate() > 0.01;
  for (const double input :
       {decision.loss_scale(), decision.clip_coefficient(), decision.learning_rate()})
    hash = RandomKey(hash).Bits(std::bit_cast<uint64_t>(input));
}

Weights World::ReadCheckpoint(const std::string& folder, int part) {
  std::vector<Shard> found;
  for (const auto& [writer, shard] : shards[folder]) {
    if (shard.weights.part == part) found.push_back(shard);
    EXPECT_EQ(shard.weights.hash, shards[folder].begin()->second.weights.hash);
  }
  for (int turn = 0; turn < std::ssize(found); ++turn) {
    EXPECT_EQ(found[turn].turn.index, turn);
    EXPECT_EQ(found[turn].turn.size, std::ssize(found));
  }
  EXPECT_FALSE(found.empty()) << folder << " is not whole";
  return found.empty() ? Weights() : found.front().weights;
}

ModelWorker::ModelWorker(World& world, uint64_t incarnation, std::string host)
    : world_(world), host_(std::move(host)), conversation_([&] {
        v1::Join identity;
        identity.set_incarnation(incarnation);
        identity.set_host(host_);
        identity.set_host_workers(world.pod_size);
        identity.set_takes_checkups(true);
        identity.set_keeps_state(true);
        identity.set_job_version(kNewestJobVersion);
        return identity;
      }()) {
  world_.workers.insert(this);
}

ModelWorker::~ModelWorker() {
  CloseSockets();
  world_.workers.erase(this);
}

std::optional<int> ModelWorker::PartHeld() const {
  const Run::Setup& stored = world_.record.stored();
  const v1::Cursor& cursor = stored.state.cursor();
  const bool has_voted = conversation_.generation() == stored.membership.generation() &&
                         order_.round() == cursor.decision().round();
  if (!holding_ || holding_->state().lineage() != stored.state.live().lineage() ||
      (weights_.updates != cursor.at().decision().adam_count() && !has_voted))
    return std::nullopt;
  return weights_.part;
}

std::vector<v1::WorkerMessage> ModelWorker::Work() {
  if (conversation_.dismissed()) CloseSockets();
  if (phase_ == Phase::kIdle) {
    if (std::optional<v1::Assignment> assignment = conversation_.TakeAssignment()) {
      Begin(*std::move(assignment));
    } else if (rescue_) {
      if (world_.OneIn(4)) WriteRescue();
    } else if (const std::optional<v1::CoordinatorMessage> dismissal =
                   conversation_.TakeDismissal()) {
      TakeStock(*dismissal);
    } else if (const std::optional<v1::Checkup> checkup = conversation_.TakeCheckup()) {
      TakeCheckup(*checkup);
    } else {
      rescue_ = conversation_.TakeRescue();
    }
  } else if (phase_ == Phase::kReceiving) {
    Receive();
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
  if (host_ == kPodWithoutData) {
    ++world_.seen["pod_without_data"];
    return result.mutable_failed()->set_lasting(true);
  }
  if (world_.Fault(20)) return result.mutable_failed()->set_message("EIO");
  result.set_probe(1);
  result.mutable_passed()->set_address(host_);
  result.mutable_passed()->set_carries_collectives(true);
}

void ModelWorker::TakeStock(const v1::CoordinatorMessage& dismissal) {
  const v1::Decision& missed = dismissal.dismissal().decision();
  if (holding_ && missed.apply()) {
    Apply(missed);
    ++world_.seen["update_finished_alone"];
  }
  v1::Holding& holding = *Say().mutable_holding();
  if (holding_) {
    holding = *holding_;
    holding.mutable_state()->set_updates(weights_.updates);
    *holding.mutable_update() = update_;
    holding.set_crc32c(ChecksumOf(weights_));
  }
  holding.set_generation(dismissal.generation());
}

void ModelWorker::WriteRescue() {
  const v1::Rescue rescue = *std::exchange(rescue_, std::nullopt);
  if (conversation_.rescue_is_moot()) return;
  ASSERT_TRUE(holding_);
  EXPECT_EQ(rescue.state().lineage(), holding_->state().lineage());
  EXPECT_EQ(rescue.state().updates(), weights_.updates);
  v1::RescueReport& report = *Say().mutable_rescued();
  report.set_folder(rescue.checkpoint().folder());
  *report.mutable_shard() =
      WriteShard(rescue.checkpoint(), rescue.writer(), {weights_, {rescue.turn(), rescue.turns()}});
}

void ModelWorker::Begin(v1::Assignment assignment) {
  generation().hosts.insert(host_);
  assignment_ = std::move(assignment);
  layout_ = WithReplicas(assignment_.job().spec().parallel(), assignment_.data());
  position_ = Position::OfRank(assignment_.rank(), layout_);
  ready_ = false;
  order_.Clear();
  update_.Clear();
  rescue_.reset();
  const auto& transfers = assignment_.healing().transfers();
  if (!assignment_.has_healing() ||
      std::ranges::count(transfers, assignment_.rank(), &v1::Healing::Transfer::receiver) > 0)
    holding_.reset();
  // Unless the assignment fixes the micro-batch, each generation chooses a different one.
  micro_ = assignment_.gpu_choices().micro();
  if (micro_ == 0) micro_ = static_cast<int>(conversation_.generation());
  EXPECT_TRUE(generation().rounds.emplace(assignment_.rank(), 0).second)
      << "two workers hold one rank";
  Say().mutable_publish()->set_key(absl::StrCat(assignment_.rank()));
  Say().mutable_lookup()->set_key(absl::StrCat((assignment_.rank() + 1) % WorldSize(layout_)));
  phase_ = Phase::kListening;
}

void ModelWorker::Take(const v1::CoordinatorMessage& answer) {
  if (answer.has_entry()) return assignment_.has_healing() ? Heal() : Load();
  if (answer.has_order()) return Obey(answer.order());
  Decide(answer.decision());
  Obey(answer.decision());
  if (!answer.decision().has_next()) SayReady().set_round(answer.decision().round());
}

void ModelWorker::Load() {
  weights_ = {.part = position_.part()};
  if (!assignment_.checkpoint().empty()) {
    if (world_.Fault(10)) {
      ++world_.seen["stale_view"];
      return Fail(v1::Failure::KIND_DAMAGED_CHECKPOINT);
    }
    // The run may have pruned the checkpoint of a generation that is over.
    if (conversation_.generation() < world_.record.stored().membership.generation() &&
        !world_.shards.contains(assignment_.checkpoint()))
      return Fail(v1::Failure::KIND_DAMAGED_CHECKPOINT);
    weights_ = world_.ReadCheckpoint(assignment_.checkpoint(), position_.part());
  }
  Keep();
}

void ModelWorker::Heal() {
  if (!holding_) {
    phase_ = Phase::kReceiving;
    return;
  }
  EXPECT_EQ(holding_->state().lineage(), assignment_.state().lineage());
  for (const v1::Healing::Transfer& transfer : assignment_.healing().transfers())
    generation().transfers[transfer.receiver()] = weights_;
  Keep();
}

void ModelWorker::Receive() {
  if (generation().broken) return Fail(v1::Failure::KIND_PEER_LOST);
  if (!generation().transfers.contains(assignment_.rank())) return;
  ASSERT_EQ(assignment_.healing().transfers_size(), 1) << "a rank has no state and no source";
  weights_ = generation().transfers[assignment_.rank()];
  if (world_.Fault(6)) ++weights_.hash;
  if (ChecksumOf(weights_) != assignment_.healing().transfers(0).crc32c())
    return Fail(v1::Failure::KIND_BAD_COPY);
  phase_ = Phase::kListening;
  Keep();
}

void ModelWorker::Keep() {
  EXPECT_EQ(weights_.part, position_.part());
  EXPECT_EQ(weights_.updates, assignment_.state().updates());
  *holding_.emplace().mutable_state() = assignment_.state();
  holding_->set_rank(assignment_.rank());
  holding_->set_data(layout_.data());
  ready_ = true;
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
  if (decision.apply()) Apply(decision);
}

void ModelWorker::Apply(const v1::Decision& decision) {
  EXPECT_TRUE(order_.rotation() == 0 && order_.purpose() != v1::StepOrder::PURPOSE_CONTROL &&
              order_.spoil().empty() && order_.loss_scale() == decision.loss_scale())
      << "step " << decision.step() << " is applied with the gradients of another round";
  weights_.Apply(decision);
  update_.set_adam_count(weights_.updates);
  update_.set_squared_norm(std::pow(decision.learning_rate(), 2) * (1 + weights_.part));
}

template <typename Orders>
void ModelWorker::Obey(const Orders& orders) {
  if (orders.has_checkpoint()) {
    if (writing_) FinishShard();
    writing_ = {orders.checkpoint(), weights_, update_};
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
  const uint64_t bits = RandomKey(weights_.hash).Bits(order_.step() * 8 + position_.part());
  v1::Vote& vote = *Say().mutable_vote();
  vote.set_step(order_.step());
  vote.set_round(order_.round());
  vote.set_loss_scale(order_.loss_scale());
  *vote.mutable_update() = update_;
  phase_ = Phase::kListening;
  for (const v1::Drill& drill : order_.spoil()) {
    if (drill.step() < order_.step()) ++world_.seen["faulty_worker_returned"];
  }
  if (world_.guarded) return VoteForGuard(vote);
  // One copy votes for all, so that the number of replicas changes the loss only as rounding would.
  if (position_.copy.index > 0) return;
  vote.set_tokens(1);
  vote.set_loss_sum(static_cast<double>(bits >> 40) + kRounding * layout_.data() +
                    (world_.flaky_devices && world_.Fault(20) ? 1e9 : 0));
  vote.set_squared_norm(static_cast<double>(bits >> 50));
  if (order_.loss_scale() > static_cast<double>(4 + bits % 256))
    vote.add_nonfinite_before_reduction("w");
}

void ModelWorker::VoteForGuard(v1::Vote& vote) const {
  const int64_t batch = order_.batch();
  const RandomKey key = RandomKey(weights_.hash).For(batch);
  const int rank = assignment_.rank();
  const bool spoilt = std::ranges::count(order_.spoil(), rank, &v1::Drill::rank) > 0;
  v1::LocalResult& local = *vote.mutable_local();
  local.set_arithmetic(1);
  local.set_sums(key.Bits(RotatedRank(rank, order_.rotation(), layout_)) + (spoilt ? 1 : 0));
  local.set_squared_norm(spoilt ? 1e12 : 1);
  if (rank > 0) return;

  const double noise =
      static_cast<double>(batch % 3) / 16 + static_cast<double>(key.Bits(0) % 64) / 4096;
  const bool garbage = std::ranges::count(kGarbageBatches, batch) > 0;
  double weight = 0;  // Of the first source. It shows in the loss.
  for (const v1::BlendWeights& era : order_.blend()) {
    if (era.first_batch() <= batch) weight = era.weights(0);
  }
  if (order_.validate()) {
    vote.add_sources();
    v1::SourceLoss& second = *vote.add_sources();
    second.set_tokens(2);
    second.set_loss_sum(2 * kLossOfSecondSource);
  }
  vote.set_tokens(1);
  vote.set_loss_sum(20 + noise + weight / 4096 +
                    (garbage || batch >= kFirstBatchOfNewKind ? 4 : 0) +
                    (weights_.damaged ? 8 : 0));
  vote.set_squared_norm(order_.spoil().empty() ? 1 + noise : 1e12);
  // No batch that a drill strikes overflows, and a spike would hide the overflow of garbage.
  if (order_.loss_scale() > 128 && (batch == 4 || batch == 18 || batch == 21))
    vote.add_nonfinite_before_reduction("w");
}

void ModelWorker::FinishShard() {
  const auto [order, weights, update] = *std::exchange(writing_, std::nullopt);
  *Say().mutable_shard() = WriteShard(order, assignment_.rank(), {weights, position_.copy});
  *said_.back().mutable_shard()->mutable_update() = update;
}

v1::ShardReport ModelWorker::WriteShard(const v1::CheckpointOrder& order, int writer,
                                        const World::Shard& shard) {
  v1::ShardReport report;
  report.set_number(order.number());
  if (world_.Fault(20)) {
    report.set_lost_storage(world_.OneIn(2));
    report.set_error("cannot write");
    return report;
  }
  EXPECT_TRUE(world_.shards[order.folder()].emplace(writer, shard).second)
      << "a shard was overwritten";
  report.mutable_written();
  return report;
}

void ModelWorker::Fail(v1::Failure::Kind kind, bool lasting) {
  v1::Failure& failure = *Say().mutable_failure();
  failure.set_kind(kind);
  failure.set_lasting(lasting);
  if (kind == v1::Failure::KIND_OWN) holding_.reset();
  CloseSockets();
}

void ModelWorker::CloseSockets() {
  if (std::exchange(phase_, Phase::kIdle) != Phase::kIdle) generation().broken = true;
  writing_.reset();
}

}  // namespace lockstep::simulation
