#include "coordinator/record/database.h"

#include "base/error.h"
#include "base/testing.h"

namespace lockstep {
namespace {

TEST(Database, ALogThatWasCutShortIsDamageAndNoPassingError) {
  const std::string file = testing::TempDir() + "cut.sqlite";
  ASSERT_OK_AND_ASSIGN(Database database, Database::Open(file, /*create=*/true));
  EXPECT_OK(database.Execute("PRAGMA journal_mode = WAL"));
  EXPECT_OK(database.Execute("CREATE TABLE steps (step INTEGER)"));
  EXPECT_OK(database.Execute("PRAGMA shrink_memory"));  // The next write must read the log.
  std::filesystem::resize_file(file + "-wal", 0);

  for (const absl::Status& status :
       {database.Execute("INSERT INTO steps VALUES (1)"), database.Verify()}) {
    EXPECT_EQ(ClassOf(status), ErrorClass::kJob) << status;
    EXPECT_THAT(status.message(), testing::HasSubstr("cut.sqlite: is damaged"));
  }
}

}  // namespace
}  // namespace lockstep
