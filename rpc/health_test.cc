#include "rpc/health.h"

#include "base/error.h"
#include "base/testing.h"
#include "rpc/dial.h"
#include "rpc/loopback.h"
#include "rpc/stall_detector.h"

namespace lockstep {
namespace {

constexpr char kCheck[] = "/grpc.health.v1.Health/Check";

RawReply Call(const ReservedPort& port, const std::string& method) {
  grpc::ClientContext context;
  return CallRaw(Dial(port.address(), {}), method, context);
}

TEST(Health, AnswersProbesAndNothingElseUntilItIsDestroyed) {
  const ReservedPort port;
  ASSERT_OK_AND_ASSIGN(auto health, Health::Serve(port.address().ToString()));
  EXPECT_EQ(Call(port, kCheck).bytes, "\x08\x01");  // The encoding of `status: SERVING`.
  EXPECT_EQ(Call(port, "/lockstep.v1.Operator/GetStatus").status.error_code(), grpc::UNIMPLEMENTED);
  health.reset();
  EXPECT_EQ(Call(port, kCheck).status.error_code(), grpc::UNAVAILABLE);
}

TEST(Health, WithoutAnAddressThereIsNoServer) { EXPECT_EQ(Health::Serve("").value(), nullptr); }

TEST(Health, AMalformedAddressIsBadInput) {
  EXPECT_THAT(Health::Serve("7072").status(), IsBadInput("--health-listen is \"7072\""));
}

TEST(Health, APortThatIsTakenIsTheHostsError) {
  const ReservedPort port;
  ASSERT_OK_AND_ASSIGN(const auto first, Health::Serve(port.address().ToString()));
  const absl::Status second = Health::Serve(port.address().ToString()).status();
  EXPECT_EQ(ClassOf(second), ErrorClass::kHost);
  EXPECT_THAT(second.message(), testing::HasSubstr("Change --health-listen"));
}

// Counts up to 1,000.
int HealthySeconds(StallDetector& detector) {
  int seconds = 0;
  while (seconds < 1000 && detector.CountSecond()) ++seconds;
  return seconds;
}

TEST(StallDetector, EachPulseIsGoodForAMinuteAndNoneIsNeededBeforeTheFirst) {
  StallDetector detector;
  EXPECT_EQ(HealthySeconds(detector), 1000);
  detector.Pulse();
  EXPECT_EQ(HealthySeconds(detector), 60);
  detector.Pulse();
  EXPECT_EQ(HealthySeconds(detector), 60);
}

}  // namespace
}  // namespace lockstep
