// A worker's connection to the coordinator, which outlives broken streams and coordinator restarts.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <thread>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/mutex.h"
#include "worker/collectives/group.h"
#include "worker/link/channel.h"
#include "worker/link/conversation.h"
#include "worker/link/deadlines.h"
#include "worker/link/read_meter.h"
#include "worker/link/watched_groups.h"

namespace lockstep {

// What a worker does with its state while it has no rank.
class StateKeeper {
 public:
  virtual ~StateKeeper() = default;

  // Applies `missed`, and says what the worker holds. That decision is empty unless it has voted.
  virtual v1::Holding TakeStock(const v1::Decision& missed) = 0;
  // Writes a shard of a rescue checkpoint, or gives it up once `interrupted` is true.
  virtual v1::ShardReport WriteRescue(const v1::Rescue& rescue,
                                      absl::FunctionRef<bool()> interrupted) = 0;
};

struct LinkOptions {
  // These two go into the Join. `node` must be printable.
  std::string node;
  int host_workers = 0;
  // Set by a relay. Its program may take any time between two votes, so it never counts as stuck.
  std::optional<v1::ClientStart> client;
  // The timer thread calls it about once a second, with how long the next call may take to come.
  std::function<void(absl::Duration patience)> pulse;
  // If nobody calls AwaitFinish() within this time of the finish, the link ends the process with
  // the run's exit code, since the training thread may be stuck in a library.
  absl::Duration exit_deadline = absl::Seconds(3);
};

// Turns the protocol into blocking calls. Conversation decides what is sent and Deadlines decides
// when. This class adds the threads:
//
//   - The training thread constructs the link, and makes the public calls.
//   - The reader thread opens one stream after another, and takes in their messages.
//   - The timer thread sends heartbeats and keeps the deadlines, so that a long step does not look
//     like a dead worker. It gives up if the training thread neither waits in a call nor makes
//     progress, which is to enter a phase, a step or a collective, or to read from a file.
//   - A survey of the peers' beacons has a thread while it lasts.
//
// When a generation ends, the calls that wait in it fail with CANCELLED, and its groups are
// aborted. The same happens when the link finishes, which is when the coordinator sends Finish or
// the worker gives up on it.
//
// Every method is thread-safe, but only one thread at a time may wait for an answer.
class CoordinatorLink final : public Rendezvous {
 public:
  // Starts to connect, and gives up if no coordinator has answered within `connect_timeout`.
  //
  // `signals` counts the stop signals that the process has caught, and must outlive the link. After
  // the first, the link asks the coordinator to let this worker leave.
  CoordinatorLink(std::unique_ptr<Dialer> dialer, absl::Duration connect_timeout,
                  const std::atomic<int>& signals, LinkOptions options = {});
  ~CoordinatorLink() override;

  // Finds out whether this host can run the job, and returns an error if it cannot.
  using Examiner = std::function<absl::StatusOr<v1::CheckupResult>(const v1::Checkup&)>;

  // Waits for the next generation and begins it, and takes any checkup meanwhile. Without an
  // examiner, each passes. Dismissals and rescues go to `keeper`, and without one get no answer.
  // Returns nothing once the link has finished.
  std::optional<v1::Assignment> AwaitAssignment(const Examiner& examine = nullptr,
                                                StateKeeper* keeper = nullptr);

  void Publish(const std::string& key, const std::string& value) override;
  absl::StatusOr<std::string> Await(const std::string& key) override;
  bool GenerationIsOver() override;

  // Tells the coordinator that the rank is idle after the decision of `round`. Then call
  // AwaitOrder() until an order has a step.
  void ReportReady(int64_t round, const std::string& device,
                   const std::optional<v1::GpuChoices>& gpu_choices = std::nullopt);
  absl::StatusOr<v1::Order> AwaitOrder();

  // Sends the rank's vote on a step, and waits for the decision. Fails if the vote is refused.
  absl::StatusOr<v1::Decision> Submit(const v1::Vote& vote);

  void ReportShard(const v1::ShardReport& report);

  // Does nothing if the generation is over, since its end is then what caused the failure.
  void ReportFailure(v1::Failure::Kind kind, std::string_view message, bool lasting = false);

  // Waits until the link has finished, and returns how the worker's part in the run ended.
  v1::Finish AwaitFinish();

  // Finishes the link now, unless it has finished already.
  void Close();

  // Sets what the next heartbeats say.
  void SetProgress(int64_t step, v1::Phase phase);
  // Says that the training thread is not stuck, in work that the link would see nothing of.
  void NoteProgress();
  // Calls `wait`, which has deadlines of its own. Meanwhile the thread does not count as stuck.
  absl::Status Unwatched(absl::FunctionRef<absl::Status()> wait);

  // Has `group` aborted when the current generation ends, and counts its collectives in the
  // heartbeats. The link shares ownership of it until ReleaseGroups(), which aborts it too.
  void Watch(std::shared_ptr<Group> group);
  void ReleaseGroups();

 private:
  void Send(v1::WorkerMessage message) ABSL_LOCKS_EXCLUDED(send_mutex_, mutex_);
  void SendInTurn(v1::WorkerMessage message) ABSL_EXCLUSIVE_LOCKS_REQUIRED(send_mutex_)
      ABSL_LOCKS_EXCLUDED(mutex_);
  absl::StatusOr<v1::CoordinatorMessage> AwaitAnswer() ABSL_LOCKS_EXCLUDED(mutex_);
  void AnswerCheckup(const v1::Checkup& checkup, const Examiner& examine);
  void AnswerDismissal(const v1::CoordinatorMessage& dismissal, StateKeeper& keeper);
  void AnswerRescue(const v1::Rescue& rescue, StateKeeper& keeper);
  bool Finished() ABSL_LOCKS_EXCLUDED(mutex_);
  // Waits for a message or the finish, and counts that as progress of the training thread.
  void AwaitChange() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void BeginTask(std::string task) ABSL_LOCKS_EXCLUDED(mutex_);

  // These run on the reader thread. ReadOneStream() returns why its stream ended.
  void RunReader();
  absl::Status ReadOneStream();
  absl::Status BeginStream(const std::shared_ptr<Channel>& channel);
  void Receive(const v1::CoordinatorMessage& message);
  void ReceiveWelcome(const v1::Welcome& welcome) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void StartSurvey(const v1::Survey& survey);

  // These run on the timer thread.
  void RunTimer();
  Deadlines::Due AwaitTick();
  bool TrySend(v1::WorkerMessage message);
  v1::WorkerMessage MakeHeartbeat();
  void ExitUnlessFinishIsTaken();

  // Only the first finish counts. GiveUp() also cancels the stream, which wakes all its users.
  void SetFinish(v1::Finish finish) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void GiveUp(std::string_view why, v1::Outcome outcome = v1::OUTCOME_FAILED)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::unique_ptr<Dialer> dialer_;
  const std::atomic<int>& signals_;
  const LinkOptions options_;
  const ReadMeter read_meter_;
  WatchedGroups groups_;  // Its calls may block, so none is made with a lock held.

  // Held from noting a message in `conversation_` until it is written. Each message therefore goes
  // to a stream once, in order, and after the Join. A write may block, so this is not `mutex_`.
  Mutex send_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);

  Mutex mutex_;       // It is never held during a call that may block.
  CondVar changed_;   // Wakes the public calls, after a message or the finish.
  CondVar stopping_;  // Wakes the link's own threads, which a message need not disturb.
  Conversation conversation_ ABSL_GUARDED_BY(mutex_);
  Deadlines deadlines_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Channel> channel_ ABSL_GUARDED_BY(mutex_);  // It is null between streams.
  v1::Heartbeat progress_ ABSL_GUARDED_BY(mutex_);
  std::string task_ ABSL_GUARDED_BY(mutex_);  // Names the training thread's work, if it is stuck.
  bool waiting_ ABSL_GUARDED_BY(mutex_) = false;  // True while that thread may take any time.
  std::optional<v1::Finish> finish_ ABSL_GUARDED_BY(mutex_);
  bool finish_taken_ ABSL_GUARDED_BY(mutex_) = false;

  // The threads come last, since they use all the other members as soon as they start.
  std::future<void> survey_;  // Only the reader thread starts one.
  std::thread reader_;
  std::thread timer_;
};

}  // namespace lockstep
