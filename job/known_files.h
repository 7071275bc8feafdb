// The input files that an earlier resolving of the job has read and checked.
#pragma once

#include <map>
#include <string>

#include "data/token_files.h"
#include "proto/job.pb.h"
#include "storage/fingerprint.h"

namespace lockstep {

class KnownFiles {
 public:
  KnownFiles(const v1::ResolvedJob& earlier, const v1::ResolvedJob& job) {
    if (earlier.model().SerializeAsString() != job.model().SerializeAsString() ||
        earlier.spec().data().token_type() != job.spec().data().token_type())
      return;
    for (const auto* files :
         {&earlier.weight_files(), &earlier.train_files(), &earlier.validation_files()}) {
      for (const v1::Fingerprint& file : *files) by_path_[file.path()] = &file;
    }
  }

  // Returns null unless the file is known, and neither it nor its mask looks changed.
  const v1::Fingerprint* Find(const std::string& path) const {
    const auto found = by_path_.find(path);
    if (found == by_path_.end() || !LooksUnchanged(*found->second)) return nullptr;
    const v1::Fingerprint& file = *found->second;
    const bool same_mask = file.has_mask() ? LooksUnchanged(file.mask())
                                           : file.token_bytes() == 0 || !MaskFileOf(path);
    return same_mask ? &file : nullptr;
  }

 private:
  std::map<std::string_view, const v1::Fingerprint*> by_path_;
};

}  // namespace lockstep
