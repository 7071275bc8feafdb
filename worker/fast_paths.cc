#include "worker/fast_paths.h"

#include "base/error.h"
#include "base/log.h"
#include "base/status_macros.h"
#include "job/job_file.h"
#include "kernels/cuda/probe.h"
#include "kernels/errors.h"
#include "worker/trainer.h"

namespace lockstep {
namespace {

// Returns why a probe refused its fast path, or nothing if it passed. Any other failure is an
// error, which names `way_out`: the job's setting that turns the fast path off.
absl::StatusOr<std::string> ObstacleIn(const absl::Status& probed, std::string_view what,
                                       std::string_view way_out) {
  if (probed.ok()) return "";
  if (!IsUnsupported(probed)) {
    return WithContext(
        probed, absl::StrCat("in the probe of fused ", what, ", which `", way_out, "` leaves out"));
  }
  Log(absl::StrCat("this worker cannot fuse ", what, ": ", probed.message()));
  return std::string(probed.message());
}

absl::StatusOr<v1::Obstacles> Probe(const v1::Assignment& assignment, const v1::DevicePlan& plan,
                                    cuda::Gpu& gpu) {
  v1::Obstacles own;
  if (plan.fused_micro() > 0) {
    const v1::ResolvedJob job = JobOfRanks(assignment, plan.fused_micro());
    const Workload workload = Trainer::Plan(job, assignment.rank(), /*on_host=*/false).workload;
    const absl::Status probed =
        cuda::ProbeAndFuseAttention(gpu, workload, IsDeterministic(job.spec()));
    ASSIGN_OR_RETURN(*own.mutable_attention(),
                     ObstacleIn(probed, "attention", "attention: chunked"));
  }
  if (plan.tries_gelu_epilogues()) {
    const absl::Status probed =
        cuda::ProbeAndUseGeluEpilogues(gpu, DTypeOf(assignment.job().spec().precision()));
    ASSIGN_OR_RETURN(*own.mutable_gelu(), ObstacleIn(probed, "GELU", "gelu: separate"));
  }
  return own;
}

}  // namespace

absl::StatusOr<FastPathChoice> ChooseFastPaths(const v1::Assignment& assignment,
                                               const v1::DevicePlan& plan, bool probed,
                                               cuda::Gpu& gpu, Rendezvous& rendezvous) {
  v1::Obstacles obstacles;
  if (plan.fused_micro() > 0 || plan.tries_gelu_epilogues()) {
    ASSIGN_OR_RETURN(const v1::Obstacles own,
                     probed ? v1::Obstacles() : Probe(assignment, plan, gpu));
    ASSIGN_OR_RETURN(obstacles, FirstObstacles(assignment, own, rendezvous));
  }
  const bool fused = plan.fused_micro() > 0 && obstacles.attention().empty();
  const bool epilogues = plan.tries_gelu_epilogues() && obstacles.gelu().empty();
  const std::string why_chunked = plan.why_chunked() + obstacles.attention();  // One is empty.
  if (!fused && assignment.job().spec().attention() == v1::ATTENTION_FUSED)
    return BadInput("attention is fused, but ", why_chunked,
                    ". Set attention to auto, to train without it.");
  if (!fused) gpu.ChunkAttention();
  if (!epilogues) gpu.Use(cuda::GeluEpilogues::kNever);
  if (assignment.job().first_gpu_arithmetic()) gpu.UseFirstArithmetic();

  FastPathChoice choice;
  choice.choices.set_micro(fused ? plan.fused_micro() : plan.micro());
  choice.choices.set_attention(fused ? v1::ATTENTION_FUSED : v1::ATTENTION_CHUNKED);
  choice.choices.set_separate_gelu(!epilogues);
  choice.description = fused ? "with fused attention" : "with chunked attention";
  if (!why_chunked.empty()) choice.description += ", since " + why_chunked;
  if (!obstacles.gelu().empty())
    choice.description += ", with a separate GELU, since " + obstacles.gelu();
  return choice;
}

}  // namespace lockstep
