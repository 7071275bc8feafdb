// A rank's state on its way to storage and back, while the storage fails and hangs.
#include "worker/state/shard_writer.h"

#include <cstdlib>
#include <cstring>
#include <future>

#include "base/testing.h"
#include "checkpoint/manifest.h"
#include "models/family.h"
#include "storage/faulty_file_system.h"
#include "worker/state/state_loader.h"

namespace lockstep {
namespace {

constexpr char kFolder[] = "/checkpoints/step-7";
constexpr char kShard[] = "/checkpoints/step-7/rank-00000.safetensors";
constexpr int64_t kStep = 7;
constexpr absl::Duration kForever = absl::InfiniteDuration();

// Saving and loading fp32 state takes only memory and copies. This device keeps the test clear of
// the CPU kernels, whose OpenMP threads ThreadSanitizer cannot follow.
class CopyingDevice final : public Device, public Stream {
 public:
  std::string Description() const override { return "test"; }
  int64_t MemoryBytes() const override { return int64_t{1} << 30; }
  absl::StatusOr<Buffer> Allocate(int64_t bytes, Memory) override {
    return Buffer(std::calloc(bytes + 1, 1), std::free);
  }
  int64_t WorkspaceBytes(const Workload&) const override { return 0; }
  absl::StatusOr<std::unique_ptr<Stream>> NewStream(Tensor) override {
    return absl::UnimplementedError("the device is its own stream");
  }
  absl::StatusOr<std::unique_ptr<StreamEvent>> NewEvent() override {
    return std::make_unique<StreamEvent>();
  }

  void Run(const Op& op) override {
    const auto& [from, to] = std::get<op::Copy>(op);
    std::memcpy(to.data(), from.data(), from.bytes());
  }
  void Record(StreamEvent&) override {}
  void WaitFor(const StreamEvent&) override {}
  absl::Status Wait(absl::Time) override { return status(); }
};

// Its shard is large enough to take several writes.
Architecture SmallGpt2() {
  v1::ModelConfig model;
  model.set_layers(1);
  model.set_width(64);
  model.set_heads(2);
  model.set_mlp_width(128);
  model.set_vocabulary(512);
  model.set_positions(8);
  model.set_tied_head(true);
  return ArchitectureOf(model);
}

v1::JobSpec InFp32() {
  v1::JobSpec spec;
  spec.set_precision(v1::PRECISION_FP32);
  return spec;
}

class ShardWriterTest : public testing::Test {
 protected:
  explicit ShardWriterTest(bool from_a_copy = false)
      : writer_(state_, /*on_host=*/true, from_a_copy, plan_) {
    CHECK_OK(plan_.Allocate(device_));
    Update(1);
  }
  ~ShardWriterTest() override { files_.Heal(); }

  // Stands for an optimizer step. Each version of the state has values of its own.
  void Update(int version) {
    for (const ModelState::StoredRole& stored : state_.stored_roles()) {
      const auto fill = [&](const Parameter& parameter, const Box& box, float* out,
                            int64_t stride) {
        for (int64_t row = 0; row < box.rows.count; ++row) {
          std::fill_n(out + row * stride, box.cols.count,
                      version * 1e5F + static_cast<int>(stored.role) * 1e4F + parameter.id * 512 +
                          box.rows.first + row);
        }
        return absl::OkStatus();
      };
      CHECK_OK(loader_.Load(stored.role, fill, device_));
    }
  }

  std::string StateBytes() const {
    std::string bytes;
    for (const ModelState::StoredRole& stored : state_.stored_roles()) {
      for (int unit = 0; unit < state_.units(); ++unit) {
        const std::span<char> values = HostValues<char>(state_.Shard(stored.role, unit));
        bytes.append(values.data(), values.size());
      }
    }
    return bytes;
  }

  std::future<absl::StatusOr<v1::Shard>> StartSaving() {
    const auto report = std::make_shared<std::promise<absl::StatusOr<v1::Shard>>>();
    std::future<absl::StatusOr<v1::Shard>> shard = report->get_future();
    const auto done = [report](const absl::StatusOr<v1::Shard>& result) {
      if (result.ok()) return report->set_value(*result);
      // Copies of a status share a reference count inside the prebuilt abseil, where
      // ThreadSanitizer cannot see it. So the test's thread gets an error that shares nothing.
      report->set_value(MakeError(ClassOf(result.status()), result.status().message()));
    };
    CHECK_OK(writer_.Start(storage_, kShard, device_, kForever, done));
    return shard;
  }

  // Does the coordinator's part.
  absl::Status Commit(const absl::StatusOr<v1::Shard>& shard) {
    v1::Manifest manifest;
    manifest.set_step(kStep);
    ASSIGN_OR_RETURN(*manifest.add_shards(), shard);
    return WriteManifest(storage_, kFolder, manifest);
  }

  absl::Status Load(int64_t step = kStep) {
    return loader_.LoadCheckpoint(storage_, kFolder, step, {}, device_);
  }

  FaultyFileSystem files_;
  Storage& storage_ = files_.storage();
  CopyingDevice device_;
  MemoryPlan plan_;
  ModelState state_{SmallGpt2(), InFp32(), Position(), {"m", "v"}, plan_};
  StateLoader loader_{state_, kForever, plan_};
  ShardWriter writer_;
};

TEST_F(ShardWriterTest, AReportedShardSurvivesACrashAndHoldsTheStateFromBeforeTheUpdate) {
  const std::string saved = StateBytes();
  auto shard = StartSaving();
  writer_.Release(kForever);
  Update(2);
  ASSERT_TRUE(StateBytes() != saved);
  shard.wait();
  files_.Crash();
  ASSERT_OK(Commit(shard.get()));
  ASSERT_OK(Load());
  EXPECT_TRUE(StateBytes() == saved);
}

TEST_F(ShardWriterTest, EachFailedCallFailsTheShardWithItsClassAndFreesTheState) {
  for (int call = 0;; ++call) {
    files_.Heal();
    ASSERT_OK(storage_.RemoveFolder("/checkpoints"));
    files_.Fail({.skip = call, .count = 1}, ErrorClass::kHost);
    const absl::Status written = StartSaving().get().status();
    EXPECT_FALSE(writer_.reading_state());
    if (files_.calls_struck() == 0) {
      EXPECT_OK(written);
      EXPECT_GT(call, 0);
      break;
    }
    EXPECT_THAT(written, IsError(ErrorClass::kHost, "injected failure")) << "call " << call;
  }
}

TEST_F(ShardWriterTest, AHungWriteIsGivenUpSoThatTheUpdateGoesOnAndTheNextShardIsWhole) {
  files_.Hang({.operation = FileOperation::kWrite});
  auto shard = StartSaving();
  files_.WaitUntilACallHangs();
  EXPECT_TRUE(writer_.reading_state());
  writer_.Release(absl::ZeroDuration());
  EXPECT_FALSE(writer_.reading_state());
  files_.Heal();
  Update(2);  // This races with the woken thread, which must not read the state again.
  EXPECT_THAT(shard.get().status(), IsError(ErrorClass::kPassing, "Set checkpoint.copy to true"));
  EXPECT_THAT(files_.List(kFolder).value(), testing::IsEmpty());

  ASSERT_OK(Commit(StartSaving().get()));
  EXPECT_OK(Load());
}

TEST_F(ShardWriterTest, AHungSyncDelaysTheReportButNotTheUpdate) {
  const std::string saved = StateBytes();
  files_.Hang({.operation = FileOperation::kSync});
  auto shard = StartSaving();
  files_.WaitUntilACallHangs();
  EXPECT_FALSE(writer_.reading_state());
  writer_.Release(absl::ZeroDuration());
  Update(2);
  EXPECT_EQ(shard.wait_for(std::chrono::seconds(0)), std::future_status::timeout);
  files_.Heal();
  ASSERT_OK(Commit(shard.get()));
  ASSERT_OK(Load());
  EXPECT_TRUE(StateBytes() == saved);
}

class CopyingShardWriterTest : public ShardWriterTest {
 protected:
  CopyingShardWriterTest() : ShardWriterTest(/*from_a_copy=*/true) {}
};

TEST_F(CopyingShardWriterTest, AHungWriteCostsNeitherTheUpdateNorTheShard) {
  const std::string saved = StateBytes();
  files_.Hang({.operation = FileOperation::kWrite});
  auto shard = StartSaving();
  files_.WaitUntilACallHangs();
  writer_.Release(absl::ZeroDuration());
  Update(2);
  files_.Heal();
  ASSERT_OK(Commit(shard.get()));
  ASSERT_OK(Load());
  EXPECT_TRUE(StateBytes() == saved);
}

using StateLoaderTest = ShardWriterTest;

TEST_F(StateLoaderTest, NoFailedCallIsTakenForCorruption) {
  ASSERT_OK(Commit(StartSaving().get()));
  for (int call = 0;; ++call) {
    files_.Heal();
    files_.Fail({.skip = call, .count = 1});
    const absl::Status loaded = Load();
    if (files_.calls_struck() == 0) {
      EXPECT_OK(loaded);
      EXPECT_GT(call, 0);
      break;
    }
    ASSERT_THAT(loaded, IsError(ErrorClass::kPassing, kFolder)) << "call " << call;
  }
}

TEST_F(StateLoaderTest, AnotherStepACutShardAndAMissingFolderAreCorruption) {
  ASSERT_OK(Commit(StartSaving().get()));
  EXPECT_THAT(Load(8), IsError(ErrorClass::kCorruption, "holds step 7, not 8"));
  ASSERT_OK(WriteObject(storage_, kShard, "cut"));
  EXPECT_THAT(Load(), IsError(ErrorClass::kCorruption, "it has 3 bytes"));
  ASSERT_OK(storage_.RemoveFolder(kFolder));
  EXPECT_THAT(Load(), IsError(ErrorClass::kCorruption, "manifest.json: cannot be read"));
}

}  // namespace
}  // namespace lockstep
