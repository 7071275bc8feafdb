#include "base/error.h"

#include "base/exit_code.h"
#include "base/testing.h"

namespace lockstep {
namespace {

TEST(Error, HasTheClassThatItWasMadeWith) {
  EXPECT_THAT(BadInput("line ", 3), IsError(ErrorClass::kJob, "line 3"));
  EXPECT_THAT(PassingError("EIO"), IsError(ErrorClass::kPassing, "EIO"));
  EXPECT_THAT(HostError("no GPU"), IsError(ErrorClass::kHost, "no GPU"));
  EXPECT_THAT(CorruptionError("checksum"), IsError(ErrorClass::kCorruption, "checksum"));
  EXPECT_FALSE(MakeError(ErrorClass::kUnclassified, "odd").ok());
}

TEST(Error, ALibrarysStatusHasNoClassWhateverItsCode) {
  for (const absl::Status& status : {absl::OkStatus(), absl::InvalidArgumentError("EINVAL"),
                                     absl::UnavailableError("x"), absl::DataLossError("x")}) {
    EXPECT_EQ(ClassOf(status), ErrorClass::kUnclassified) << status;
  }
}

TEST(Error, KeepsItsClassWhenGivenContext) {
  EXPECT_THAT(WithContext(HostError("no GPU"), "rank 3"),
              IsError(ErrorClass::kHost, "rank 3: no GPU"));
  EXPECT_OK(WithContext(absl::OkStatus(), "rank 3"));
}

TEST(ExitCode, IsTwoOnlyWhereARestartCannotHelp) {
  EXPECT_EQ(ExitCodeOf(absl::OkStatus()), 0);
  EXPECT_EQ(ExitCodeOf(BadInput("x")), 2);
  EXPECT_EQ(ExitCodeOf(CorruptionError("x")), 2);
  EXPECT_EQ(ExitCodeOf(PassingError("x")), 1);
  EXPECT_EQ(ExitCodeOf(HostError("x")), 1);
  EXPECT_EQ(ExitCodeOf(absl::InvalidArgumentError("a library's EINVAL")), 1);
}

}  // namespace
}  // namespace lockstep
