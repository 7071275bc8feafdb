#include "job/job_file.h"

#include "absl/strings/str_replace.h"
#include "base/testing.h"

namespace lockstep {
namespace {

constexpr char kJob[] = "model: {from: m}\ndata:\n  train: text.txt\nsteps: 10\n";

absl::StatusOr<JobFile> Load(const std::string& text,
                             const std::vector<std::string>& overrides = {}) {
  const ScratchFolder folder;
  return LoadJobFile(folder.Write("job.yaml", text), overrides);
}

TEST(JobFile, FillsInDefaultsAroundWhatIsGiven) {
  ASSERT_OK_AND_ASSIGN(
      const JobFile job,
      Load(std::string(kJob) + "optimizer: {lr: 1e-2, betas: [0.5, 0.6]}\nfaults:\n"));
  EXPECT_EQ(job.spec.optimizer().lr(), 0.01);
  EXPECT_THAT(job.spec.optimizer().betas(), testing::ElementsAre(0.5, 0.6));
  EXPECT_EQ(job.spec.optimizer().clip_norm(), 1);
  EXPECT_EQ(job.spec.precision(), v1::PRECISION_BF16);
  EXPECT_EQ(job.spec.loss_scale().max(), 0x1p32);
  EXPECT_EQ(ToDuration(job.spec.faults().step_timeout()), absl::Minutes(10));
}

TEST(JobFile, ReadsTheSameHoweverItWasSaved) {
  const std::string clean = std::string(kJob) + "precision: fp16\n";
  for (const std::string& text :
       {"\xEF\xBB\xBF" + clean, absl::StrReplaceAll(clean, {{"\n", "\r\n"}}),
        "---\n\n" + clean + "\n\n---\n",
        absl::StrReplaceAll(clean, {{"precision: fp16\n", "Precision: FP16"}}),
        absl::StrReplaceAll(clean, {{"10", "1e1"}}),
        std::string("{\n\t\"model\": {\"from\": \"m\"},\n\t\"data\": {\"train\": "
                    "[\"text.txt\"]},\n\t\"steps\": 10, \"precision\": \"fp16\"\n}")}) {
    ASSERT_OK_AND_ASSIGN(const JobFile job, Load(text));
    EXPECT_EQ(job.spec.SerializeAsString(), Load(clean)->spec.SerializeAsString()) << text;
  }
}

TEST(JobFile, TheLastOverrideWinsAndTextStaysText) {
  ASSERT_OK_AND_ASSIGN(const JobFile job, Load(kJob, {"steps=5", "steps=7", "data.train=a: b #c",
                                                      "data.shuffle=false", "parallel={data: 2}",
                                                      "inject=[{step: 3, rank: 1, value: nan}]"}));
  EXPECT_EQ(job.spec.steps(), 7);
  EXPECT_THAT(job.spec.data().train(), testing::ElementsAre("a: b #c"));
  EXPECT_FALSE(job.spec.data().shuffle());
  EXPECT_EQ(job.spec.inject(0).value(), v1::Drill::VALUE_NAN);
}

TEST(JobFile, NamesThePlaceTheCauseAndTheRemedy) {
  const std::pair<std::string, std::string> cases[] = {
      {"presicion: fp16", "job.yaml:5: unknown key \"presicion\". Did you mean precision?"},
      {"lr: 1", "Did you mean optimizer.lr?"},
      {"batch:\n  size: 3", "job.yaml:6: unknown key \"batch.size\". Use one of global, micro."},
      {"steps: 3", "job.yaml:5: steps appears twice"},
      {"seed: many", "job.yaml:5: seed is \"many\", but must be a whole number"},
      {"seed: -1", "must be a whole number from 0"},
      {"batch: {global: 2.5}", "batch.global is \"2.5\""},
      {"batch: {global: 3000000000}", "below 2^31"},
      {"batch: {micro: 0}", "must be auto, or a whole number from 1"},
      {"batch: 8", "batch is \"8\", but must hold keys and values, such as {global: ...}"},
      {"precision: fp8", "must be one of fp16, bf16, fp32"},
      {"optimizer: {lr: .nan}", "must be a finite number"},
      {"optimizer: {betas: 0.9}", "must be two numbers"},
      {"faults: {step_timeout: 10}", "a time with its unit"},
      {"loss_scale: {backoff_factor: 2}", "Write 0.5."},
      {"parallel: {data: 3}", "job.yaml:5: parallel.data is 3, which does not divide batch.global"},
      {"parallel: {pipeline: 2, zero: 2}", "Use 1, or no pipeline"},
      {"parallel: {data: 0}", "parallel.data is 0"},
      {"parallel: {data: 4, zero_group: 3}",
       "job.yaml:5: parallel.zero_group is 3, which does not divide parallel.data, 4. Use 1, 2, 4 "
       "or auto."},
      {"parallel: {data: 4, min_data: 0}", "parallel.min_data is 0. Use a value from 1 to 4."},
      {"parallel: {data: 8, zero: 1, min_data: 5}", "Set parallel.zero_group to 2, or remove"},
      {"batch: {micro: 3}", "Use a divisor of 8"},
      {"inject:\n- {step: 1}\n- {step: 1, rank: 1}", "job.yaml:7: inject[1].rank is 1"},
      {"seed: [", "is not valid YAML"},
      {"---\nseed: 1", "job.yaml:6: more follows"},
      {"seed: " + std::string(5000, '['), "past the limit"},
      {"#" + std::string(1 << 20, ' '), "the limit is 1048576"}};
  for (const auto& [extra, message] : cases)
    EXPECT_THAT(Load(kJob + extra).status(), IsBadInput(message));
  EXPECT_THAT(Load("").status(), IsBadInput("job.yaml: model.from is missing"));
  EXPECT_THAT(Load(",").status(), IsBadInput("job.yaml"));
  EXPECT_THAT(Load(kJob, {"steps"}).status(), IsBadInput("--set steps: has no value"));
  EXPECT_THAT(Load(kJob, {"batch.global=0"}).status(),
              IsBadInput("--set batch.global=0: batch.global is 0"));
}

}  // namespace
}  // namespace lockstep
