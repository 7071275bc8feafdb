// From a job's `lora` key to the adapter that its model trains.
#pragma once

#include "absl/status/status.h"
#include "job/job_file.h"
#include "proto/job.pb.h"

namespace lockstep {

// transformers puts an adapter that lies in a model's folder on top of the model. This refuses such
// a folder unless `lora.from` names it too. The job's two paths must be absolute.
absl::Status CheckAdapterInModelFolder(const JobFile& file, const v1::JobSpec& spec);

// Settles `spec.lora` and `model.adapter` in a job whose model has been read. It reads no weights.
absl::Status ResolveAdapter(const JobFile& file, v1::ResolvedJob& job);

// Checks the weights of `lora.from`, and fills `adapter_files`. The model's own are resolved.
absl::Status ResolveAdapterWeights(const JobFile& file, v1::ResolvedJob& job);

}  // namespace lockstep
