#include "coordinator/record/database.h"

#include <unistd.h>

#include "absl/strings/str_replace.h"
#include "base/error.h"
#include "base/status_macros.h"
#include "sqlite3.h"

namespace lockstep {
namespace {

constexpr int kBusyTimeoutMs = 10'000;

int Bind(sqlite3_stmt* statement, int index, const Database::Value& value) {
  if (const auto* integer = std::get_if<int64_t>(&value))
    return sqlite3_bind_int64(statement, index, *integer);
  if (const auto* text = std::get_if<std::string_view>(&value)) {
    return sqlite3_bind_text64(statement, index, text->data(), text->size(), SQLITE_STATIC,
                               SQLITE_UTF8);
  }
  const std::string bytes =
      std::get<const google::protobuf::MessageLite*>(value)->SerializeAsString();
  return sqlite3_bind_blob64(statement, index, bytes.data(), bytes.size(),
                             SQLITE_TRANSIENT);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

int64_t Database::Row::Integer(int column) const {
  return sqlite3_column_int64(statement_, column);
}

std::string Database::Row::Text(int column) const {
  const auto* bytes = static_cast<const char*>(sqlite3_column_blob(statement_, column));
  return bytes == nullptr ? "" : std::string(bytes, sqlite3_column_bytes(statement_, column));
}

absl::Status Database::Row::Parse(int column, google::protobuf::MessageLite& message) const {
  if (message.ParseFromString(Text(column))) return absl::OkStatus();
  return BadInput(database_.file_, ": is damaged: a row is not a ", message.GetTypeName(),
                  ". Restore it from a copy.");
}

void Database::Close::operator()(sqlite3* handle) const { sqlite3_close(handle); }

absl::StatusOr<Database> Database::Open(const std::filesystem::path& file, bool create) {
  Database database;
  database.file_ = file;
  const std::filesystem::path absolute = std::filesystem::absolute(file);
  std::string uri = "file://" + absl::StrReplaceAll(absolute.string(),
                                                    {{"%", "%25"}, {"?", "%3F"}, {"#", "%23"}});
  // Even a reader creates a write-ahead log beside the file, which fails in a read-only folder. If
  // no log is there, no coordinator is writing, so the file can be opened as immutable.
  if (!create && access(absolute.parent_path().c_str(), W_OK) != 0 &&
      access((absolute.string() + "-wal").c_str(), F_OK) != 0) {
    uri += "?immutable=1";
  }
  sqlite3* handle = nullptr;
  const int result = sqlite3_open_v2(
      uri.c_str(), &handle,
      SQLITE_OPEN_URI | SQLITE_OPEN_READWRITE | (create ? SQLITE_OPEN_CREATE : 0), nullptr);
  database.handle_.reset(handle);
  if (result != SQLITE_OK) return database.LastError();
  sqlite3_busy_timeout(handle, kBusyTimeoutMs);
  return database;
}

absl::Status Database::Query(std::string_view sql, std::initializer_list<Value> values,
                             absl::FunctionRef<absl::Status(const Row&)> on_row) const {
  sqlite3_stmt* statement = nullptr;
  if (sqlite3_prepare_v2(handle_.get(), sql.data(), static_cast<int>(sql.size()), &statement,
                         nullptr) != SQLITE_OK)
    return LastError();
  const std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)> owner(statement, sqlite3_finalize);
  for (int index = 1; const Value& value : values) {
    if (Bind(statement, index++, value) != SQLITE_OK) return LastError();
  }
  int result = 0;
  while ((result = sqlite3_step(statement)) == SQLITE_ROW)
    RETURN_IF_ERROR(on_row(Row(*this, statement)));
  return result == SQLITE_DONE ? absl::OkStatus() : LastError();
}

absl::Status Database::Execute(std::string_view sql, std::initializer_list<Value> values) {
  return Query(sql, values, [](const Row&) { return absl::OkStatus(); });
}

absl::Status Database::Transaction(absl::FunctionRef<absl::Status()> body) {
  RETURN_IF_ERROR(Execute("BEGIN IMMEDIATE"));
  absl::Status status = body();
  if (status.ok()) status = Execute("COMMIT");
  if (!status.ok()) Execute("ROLLBACK").IgnoreError();  // SQLite may have rolled back already.
  return status;
}

absl::Status Database::LastError() const {
  const int code = sqlite3_errcode(handle_.get());
  const std::string message = absl::StrCat(file_, ": ", sqlite3_errmsg(handle_.get()));
  if (code == SQLITE_NOTADB || code == SQLITE_CORRUPT)
    return BadInput(message, ". Restore it from a copy.");
  // A full disk, an I/O error or a lock that another process holds may all pass.
  return PassingError(message);
}

}  // namespace lockstep
