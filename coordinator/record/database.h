// A thin wrapper of the SQLite calls that the record needs, with statuses for errors.
#pragma once

#include <sys/types.h>
#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <variant>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "google/protobuf/message.h"

struct sqlite3;
struct sqlite3_stmt;

namespace lockstep {

// One connection. It is not thread-safe. An error is the job's if the file is damaged, and
// otherwise a passing one.
class Database {
 public:
  // A message is stored as a blob that ends in a checksum of itself and of `salt`.
  struct Blob {
    const google::protobuf::Message& message;
    std::string_view salt;
  };
  using Value = std::variant<int64_t, std::string_view, Blob>;

  // One row of a result, valid only during the callback that receives it.
  class Row {
   public:
    Row(const Database& database, sqlite3_stmt* statement)
        : database_(database), statement_(statement) {}

    int64_t Integer(int column) const;
    std::string Text(int column) const;
    // A blob with no checksum is from the first release, and is taken as it is.
    absl::Status Parse(int column, google::protobuf::Message& message,
                       std::string_view salt = "") const;

   private:
    const Database& database_;
    sqlite3_stmt* statement_;
  };

  static absl::StatusOr<Database> Open(const std::filesystem::path& file, bool create);

  // Runs one statement, with a value for each `?`, and passes on each row of its result.
  absl::Status Query(std::string_view sql, std::initializer_list<Value> values,
                     absl::FunctionRef<absl::Status(const Row&)> on_row) const;
  absl::Status Execute(std::string_view sql, std::initializer_list<Value> values = {});

  // Commits if `body` succeeds, and otherwise leaves the database as it was.
  absl::Status Transaction(absl::FunctionRef<absl::Status()> body);

  // True if the file or its write-ahead log is no longer at its path, so that nobody who opens the
  // path would see what this connection does.
  bool HasMoved() const;
  // Writes all that this connection sees to a new file.
  absl::Status CopyTo(const std::filesystem::path& file);

  // Reads every page from the disk, and checks how they fit together.
  absl::Status Verify() const;
  // Checks one table against its indices.
  absl::Status VerifyTable(std::string_view table) const;

  absl::Status Damaged(std::string_view how) const;

 private:
  struct Close {
    void operator()(sqlite3* handle) const;
  };

  absl::Status RunCheck(std::string_view pragma) const;
  absl::Status LastError() const;
  absl::Status DamagedUnlessUnread(std::string_view how) const;

  std::string file_;
  mutable ino_t log_inode_ = 0;  // Of the write-ahead log, once HasMoved() has seen one.
  std::unique_ptr<sqlite3, Close> handle_;
};

}  // namespace lockstep
