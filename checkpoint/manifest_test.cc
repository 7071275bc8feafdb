#include "checkpoint/manifest.h"

#include "absl/crc/crc32c.h"
#include "base/testing.h"

namespace lockstep {
namespace {

// Every rank opens every shard, but only one reads it through.
TEST(Checkpoint, EveryRankGivesTheSameCauseForADamagedShard) {
  const safetensors::Entry piece[] = {{"master/w@0,0", "F32", {1, 4}}};
  const std::string whole = safetensors::MakeHeader(piece) + std::string(16, '\0');
  const std::string cut = whole.substr(0, whole.size() - 1);
  std::string flipped = whole;
  flipped[8] ^= 1;  // The header's opening brace.

  for (const std::string& damaged : {cut, flipped}) {
    const ScratchFolder folder;
    v1::Manifest manifest;
    for (const char* name : {"rank-00000.safetensors", "rank-00001.safetensors"}) {
      v1::Shard& shard = *manifest.add_shards();
      shard.set_file(name);
      shard.set_bytes(std::ssize(whole));
      shard.set_crc32c(static_cast<uint32_t>(absl::ComputeCrc32c(whole)));
      folder.Write(name, manifest.shards_size() == 1 ? whole : damaged);
    }
    ASSERT_OK(WriteManifest(folder.path(), manifest));

    const absl::Status checked = ReadWholeCheckpoint(folder.path(), {1, 2}).status();
    EXPECT_THAT(checked, IsBadInput("rank-00001.safetensors: is damaged"));
    EXPECT_OK(ReadWholeCheckpoint(folder.path(), {0, 2}).status());
    EXPECT_EQ(OpenShards(folder.path(), manifest).status(), checked);
  }
}

}  // namespace
}  // namespace lockstep
