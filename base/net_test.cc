#include "base/net.h"

#include "base/testing.h"

namespace lockstep {
namespace {

TEST(HostPort, SplitsAtTheLastColon) {
  ASSERT_OK_AND_ASSIGN(const HostPort address, HostPort::Parse("--listen", "[fd00::1]:65535"));
  EXPECT_EQ(address.host, "[fd00::1]");
  EXPECT_EQ(address.port, 65535);
  EXPECT_EQ(address.ToString(), "[fd00::1]:65535");
}

TEST(HostPort, AnEmptyHostMeansLoopback) {
  ASSERT_OK_AND_ASSIGN(const HostPort address, HostPort::Parse("--listen", ":0"));
  EXPECT_EQ(address.ToString(), "127.0.0.1:0");
}

TEST(HostPort, AMissingOrImpossiblePortNamesTheFlagAndTheText) {
  for (const std::string text :
       {"", "7070", "host", "host:", "host:http", "host:-1", "host:65536"}) {
    EXPECT_THAT(HostPort::Parse("--listen", text).status(),
                IsBadInput("--listen is \"" + text + "\". Write HOST:PORT"));
  }
}

TEST(HostPort, OnlyAddressesThatNoOtherHostReachesAreLoopback) {
  for (const char* host : {"127.0.0.1", "127.255.0.9", "localhost", "[::1]"})
    EXPECT_TRUE(HostPort{host}.IsLoopback()) << host;
  for (const char* host :
       {"0.0.0.0", "[::]", "128.0.0.1", "1.0.0.127", "127.0.0.1.example", "node"})
    EXPECT_FALSE(HostPort{host}.IsLoopback()) << host;
}

TEST(Resolve, TakesAnIpv6AddressWithOrWithoutBrackets) {
  for (const char* host : {"[fd00::1]", "fd00::1"}) {
    const SocketAddresses found = Resolve({host, 7070}, {.ai_flags = AI_NUMERICHOST});
    ASSERT_NE(found, nullptr) << host;
    EXPECT_EQ(found->ai_family, AF_INET6);
  }
  EXPECT_EQ(Resolve({"no address", 7070}, {.ai_flags = AI_NUMERICHOST}), nullptr);
}

}  // namespace
}  // namespace lockstep
