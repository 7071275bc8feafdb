// The CPU implementation of each op in kernels/ops.h. An op is finished when its function returns.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/cpu/team.h"
#include "kernels/cpu/workspace.h"
#include "kernels/ops.h"

namespace lockstep::cpu {

absl::Status Run(const op::Linear& op, const Team& team);
absl::Status Run(const op::LinearBackward& op, const Team& team);
absl::Status Run(const op::MatMul& op, const Team& team);
absl::Status Run(const op::Gelu& op, const Team& team);
absl::Status Run(const op::GeluBackward& op, const Team& team);
absl::Status Run(const op::LinearGeluBackward& op, const Team& team);
absl::Status Run(const op::SwiGlu& op, const Team& team);
absl::Status Run(const op::SwiGluBackward& op, const Team& team);
absl::Status Run(const op::Rotate& op, const Team& team);
absl::Status Run(const op::ResidualNorm& op, const Team& team);
absl::Status Run(const op::NormBackward& op, const Team& team);
absl::Status Run(const op::HeadNorm& op, const Team& team);
absl::Status Run(const op::HeadNormBackward& op, const Team& team);
absl::Status Run(const op::Embedding& op, const Team& team);
absl::Status Run(const op::EmbeddingBackward& op, const Team& team);
absl::Status Run(const op::Attention& op, const Team& team);
absl::Status Run(const op::AttentionBackward& op, const Team& team);
absl::Status Run(const op::LogitStatistics& op, const Team& team);
absl::Status Run(const op::CrossEntropy& op, const Team& team);
absl::Status Run(const op::Scan& op, const Team& team);
absl::Status Run(const op::Update& op, const Team& team);
absl::Status Run(const op::Measure& op, const Team& team);
absl::Status Run(const op::Cast& op, const Team& team);
absl::Status Run(const op::Add& op, const Team& team);
absl::Status Run(const op::Scale& op, const Team& team);
absl::Status Run(const op::Fill& op, const Team& team);
absl::Status Run(const op::Copy& op, const Team& team);

}  // namespace lockstep::cpu
