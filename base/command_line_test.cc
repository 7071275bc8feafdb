#include "base/command_line.h"

#include <cstdlib>
#include <string>
#include <vector>

#include "base/testing.h"

namespace lockstep {
namespace {

using testing::ElementsAre;
using Words = std::vector<std::string>;

constexpr char kVariable[] = "COMMAND_LINE_TEST_PEER";

struct Flags {
  std::string job, out, peer = "default";
  Words overrides;
  int standbys = 7;
  absl::Duration wait = absl::Minutes(10);
  int64_t memory = -1;
  bool watch = false;
};

CommandLine LineOf(Words words) {
  words.insert(words.begin(), "demo");
  std::vector<char*> argv;
  argv.reserve(words.size());
  for (std::string& word : words) argv.push_back(word.data());
  return {"demo", "Shows things.", argv};
}

absl::StatusOr<Flags> Parse(Words words) {
  Flags flags;
  CommandLine line = LineOf(std::move(words));
  line.AddArgument("JOB", &flags.job);
  line.AddText("out", "DIR", &flags.out, "").Required();
  line.AddText("peer", "HOST", &flags.peer, "").OrVariable(kVariable);
  line.AddList("set", "KEY=VALUE", &flags.overrides, "");
  line.AddNumber("standbys", 0, 64, &flags.standbys, "");
  line.AddDuration("wait", &flags.wait, "");
  line.AddSize("memory", &flags.memory, "");
  line.AddSwitch("watch", &flags.watch, "");
  RETURN_IF_ERROR(line.Parse());
  return flags;
}

// Parses `words` after the argument and the flag that are required.
absl::StatusOr<Flags> ParseMore(Words words) {
  words.insert(words.begin(), {"job", "--out", "o"});
  return Parse(std::move(words));
}

TEST(CommandLine, AFieldKeepsItsDefaultUnlessItsFlagIsGiven) {
  ASSERT_OK_AND_ASSIGN(const Flags flags, ParseMore({}));
  EXPECT_EQ(flags.peer, "default");
  EXPECT_EQ(flags.standbys, 7);
  EXPECT_EQ(flags.wait, absl::Minutes(10));
  EXPECT_EQ(flags.memory, -1);
  EXPECT_FALSE(flags.watch);
}

TEST(CommandLine, FlagsMayComeOnEitherSideOfAnArgument) {
  ASSERT_OK_AND_ASSIGN(const Flags flags,
                       Parse({"--set", "a=1", "--watch", "job", "--out=x=y", "--set=b=2", "--wait",
                              "90s", "--standbys", "010"}));
  EXPECT_EQ(flags.job, "job");
  EXPECT_EQ(flags.out, "x=y");
  EXPECT_THAT(flags.overrides, ElementsAre("a=1", "b=2"));
  EXPECT_EQ(flags.wait, absl::Seconds(90));
  EXPECT_EQ(flags.standbys, 10);
  EXPECT_TRUE(flags.watch);
}

TEST(CommandLine, OnlyTheLastValueOfARepeatedFlagIsRead) {
  ASSERT_OK_AND_ASSIGN(const Flags flags, ParseMore({"--out", "last", "--wait=soon", "--wait=1s",
                                                     "--watch", "--watch"}));
  EXPECT_EQ(flags.out, "last");
  EXPECT_EQ(flags.wait, absl::Seconds(1));
  EXPECT_TRUE(flags.watch);
}

TEST(CommandLine, ValuesArriveUnchanged) {
  for (const std::string value : {"-1", "--watch", "--", "-h", "a,b", "[a,b]", "[]", "[[aa]]", "[",
                                  "{}", "%%", "++", "=", "\"a b\"", "a\\n", " "}) {
    SCOPED_TRACE(value);
    setenv(kVariable, value.c_str(), /*replace=*/1);
    const absl::StatusOr<Flags> flags =
        Parse({"--out", value, "--set", value, "--set=" + value, "--", value});
    unsetenv(kVariable);
    ASSERT_OK(flags.status());
    EXPECT_THAT((Words{flags->job, flags->out, flags->peer}), testing::Each(value));
    EXPECT_THAT(flags->overrides, ElementsAre(value, value));
    EXPECT_FALSE(flags->watch);
  }
}

TEST(CommandLine, TheLastArgumentMayTakeAllThatRemain) {
  Words files;
  bool force = false;
  CommandLine line = LineOf({"{}", "%%", "--force", "[a,b]", "", "-", "--", "--force", "--"});
  line.AddArguments("FILE", &files);
  line.AddSwitch("force", &force, "");
  ASSERT_OK(line.Parse());
  EXPECT_THAT(files, ElementsAre("{}", "%%", "[a,b]", "", "-", "--force", "--"));
  EXPECT_TRUE(force);
}

TEST(CommandLine, AnAbbreviationSelectsTheFirstFlagThatFits) {
  ASSERT_OK_AND_ASSIGN(const Flags flags, ParseMore({"--s", "a=1", "--st=2", "--wat"}));
  EXPECT_THAT(flags.overrides, ElementsAre("a=1"));
  EXPECT_EQ(flags.standbys, 2);
  EXPECT_TRUE(flags.watch);
}

TEST(CommandLine, AFlagOverridesItsVariableAndAnEmptyVariableIsIgnored) {
  setenv(kVariable, "inherited", /*replace=*/1);
  EXPECT_EQ(ParseMore({}).value().peer, "inherited");
  EXPECT_EQ(ParseMore({"--peer", "typed"}).value().peer, "typed");
  setenv(kVariable, "", /*replace=*/1);
  EXPECT_EQ(ParseMore({}).value().peer, "default");
  unsetenv(kVariable);
}

TEST(CommandLine, SizesHaveDecimalOrBinaryUnits) {
  const std::pair<const char*, int64_t> sizes[] = {{"80GB", 80'000'000'000},
                                                   {"24 GiB", int64_t{24} << 30},
                                                   {"1.5m", 1'500'000},
                                                   {"100000", 100'000},
                                                   {"99999999TB", int64_t{1} << 62}};
  for (const auto& [text, bytes] : sizes)
    EXPECT_EQ(ParseMore({"--memory", text}).value().memory, bytes) << text;
}

TEST(CommandLine, AnErrorNamesTheWordAtFault) {
  const std::pair<Words, const char*> cases[] = {
      {{"--wtach"}, "unknown flag --wtach"},
      {{"--wtach", "--help"}, "unknown flag --wtach"},
      {{"-5"}, "unknown flag -5"},
      {{"--wa"}, "--wa could be --wait or --watch"},
      {{"--watch=no"}, "--watch takes no value"},
      {{"--peer"}, "--peer needs a value"},
      {{"--peer", ""}, "--peer needs a value"},
      {{"--peer=", "--watch"}, "--peer needs a value"},
      {{"[more]", "still more"}, "unexpected argument [more]"},
      {{"--standbys=65"}, "--standbys is \"65\". Use a number from 0 to 64."},
      {{"--standbys=0x1"}, "--standbys is \"0x1\""},
      {{"--wait=-1s"}, "--wait is \"-1s\". Write a time such as"},
      {{"--memory=80"}, "--memory is \"80\". Write a size with its unit"},
  };
  for (const auto& [words, message] : cases)
    EXPECT_THAT(ParseMore(words).status(), IsBadInput(message));
  EXPECT_THAT(ParseMore({"--wtach"}).status().ToString(),
              testing::HasSubstr("usage: demo JOB --out DIR [--peer HOST]"));
  EXPECT_THAT(Parse({}).status(), IsBadInput("JOB is missing"));
  EXPECT_THAT(Parse({"job"}).status(), IsBadInput("--out DIR is missing"));
}

TEST(CommandLine, HelpNamesEachFlagAndItsVariable) {
  Flags flags;
  CommandLine line = LineOf({});
  line.AddArguments("FILE", &flags.overrides);
  line.AddText("peer", "HOST", &flags.peer, "who to ask").OrVariable("PEER").Required();
  line.AddSwitch("watch", &flags.watch, "again");
  EXPECT_EQ(line.Help(),
            "usage: demo FILE... --peer HOST [--watch]\n\nShows things.\n\n"
            "  --peer HOST                  who to ask [$PEER]\n"
            "  --watch                      again\n");
}

TEST(CommandLineDeathTest, HelpExitsWithZeroWhateverIsMissingOrFollows) {
  for (const char* help : {"--help", "--he", "-h"})
    EXPECT_EXIT(Parse({help, "--wtach"}).IgnoreError(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace lockstep
