#include "base/text.h"

#include "base/testing.h"

namespace lockstep {
namespace {

TEST(Printable, KeepsTextInAnyScript) { EXPECT_EQ(Printable("café 数据 ¡\\"), "café 数据 ¡\\"); }

TEST(Printable, EscapesControlCharactersAndStrayBytes) {
  EXPECT_EQ(Printable("a\x1b[2J\n\x7f\xc2\x9b"), R"(a\x1b[2J\x0a\x7f\xc2\x9b)");
  EXPECT_EQ(Printable("caf\xe9 é \xe6\x95"), R"(caf\xe9 é \xe6\x95)");
  EXPECT_EQ(Printable("\xc2"), R"(\xc2)");
}

}  // namespace
}  // namespace lockstep
