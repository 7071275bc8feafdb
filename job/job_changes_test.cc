#include "job/job_changes.h"

#include "base/testing.h"
#include "job/job_file.h"

namespace lockstep {
namespace {

v1::ResolvedJob JobWith(const std::string& yaml) {
  v1::ResolvedJob job;
  *job.mutable_spec() = DefaultJobSpec();
  job.mutable_spec()->set_steps(10);
  job.add_train_files()->set_path("corpus.txt");
  Places places;
  CHECK_OK(MergeYaml(yaml, "test", *job.mutable_spec(), places));
  return job;
}

TEST(ChangesOnResume, NamesEachKeyThatChanged) {
  ASSERT_OK_AND_ASSIGN(const auto changes,
                       ChangesOnResume(JobWith(""),
                                       JobWith("{steps: 20, optimizer: {betas: [0.8, 0.9], "
                                               "schedule: constant}, faults: {step_timeout: 1h}}"),
                                       10));
  EXPECT_THAT(changes,
              testing::ElementsAre("steps changed from 10 to 20",
                                   "optimizer.schedule changed from cosine to constant",
                                   "optimizer.betas changed from [0.9, 0.95] to [0.8, 0.9]",
                                   "faults.step_timeout changed from 10m to 1h"));
}

TEST(ChangesOnResume, RefusesByNameWhatTheRecordedStepsDependOn) {
  for (const auto& [yaml, message] : {std::pair("seed: 1", "seed changed from 0 to 1"),
                                      {"precision: fp16", "precision changed from bf16 to fp16"},
                                      {"gradient_dtype: model", "gradient_dtype changed"},
                                      {"batch: {global: 4}", "batch.global changed"},
                                      {"steps: 5", "has already done 7"}}) {
    EXPECT_THAT(ChangesOnResume(JobWith(""), JobWith(yaml), 7).status(), IsBadInput(message));
  }
}

TEST(CarryGpuArithmetic, KeepsTheChoicesUnlessAKeyBehindThemChanges) {
  const auto micro_after = [](const std::string& change) {
    v1::ResolvedJob now = JobWith(change);
    v1::GpuChoices choices;
    choices.set_micro(4);
    CarryGpuArithmetic(JobWith(""), now, choices);
    EXPECT_FALSE(now.first_gpu_arithmetic());
    return choices.micro();
  };
  EXPECT_EQ(micro_after("{steps: 20, device: cuda}"), 4);
  for (const char* change : {"parallel: {data: 2}", "batch: {micro: 2}", "attention: fused",
                             "deterministic: false", "gelu: separate"})
    EXPECT_EQ(micro_after(change), 0) << change;
}

TEST(CarryGpuArithmetic, AJobFromBeforeFusedAttentionGoesOnAsItBegan) {
  v1::ResolvedJob released = JobWith(""), first = JobWith(""), second = JobWith(""),
                  moved = JobWith("attention: fused");
  released.mutable_spec()->clear_deterministic();
  EXPECT_THAT(ChangesOnResume(released, first, 7).value(), testing::IsEmpty());
  v1::GpuChoices choices;
  CarryGpuArithmetic(released, first, choices);
  CarryGpuArithmetic(first, second, choices);
  CarryGpuArithmetic(second, moved, choices);
  EXPECT_TRUE(second.first_gpu_arithmetic());
  EXPECT_FALSE(moved.first_gpu_arithmetic());
}

TEST(ChangesOnResume, AFileMayMoveButNotChange) {
  v1::ResolvedJob now = JobWith("");
  now.mutable_train_files(0)->set_path("moved.txt");
  EXPECT_OK(ChangesOnResume(JobWith(""), now, 7).status());
  now.mutable_train_files(0)->set_crc32c(1);
  EXPECT_THAT(ChangesOnResume(JobWith(""), now, 7).status(),
              IsBadInput("moved.txt: is not the file"));
}

}  // namespace
}  // namespace lockstep
