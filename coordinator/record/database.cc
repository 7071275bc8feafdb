#include "coordinator/record/database.h"

#include <sys/stat.h>
#include <unistd.h>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_replace.h"
#include "base/error.h"
#include "base/status_macros.h"
#include "google/protobuf/unknown_field_set.h"
#include "sqlite3.h"
#include "storage/file.h"

namespace lockstep {
namespace {

constexpr int kBusyTimeoutMs = 10'000;

// The checksum is a fixed32 field number 2047, which every reader of protobuf passes over.
constexpr std::string_view kChecksumTag = "\xFD\x7F";
constexpr size_t kTrailerBytes = kChecksumTag.size() + sizeof(uint32_t);

std::string TrailerOf(std::string_view bytes, std::string_view salt) {
  const auto crc = static_cast<uint32_t>(absl::ExtendCrc32c(absl::ComputeCrc32c(salt), bytes));
  return absl::StrCat(kChecksumTag,
                      std::string_view(reinterpret_cast<const char*>(&crc), sizeof crc));
}

// SQLite reports some failures of read(), such as EIO, as a malformed database.
int LastSystemError(sqlite3* handle) {
  int error = 0;
  sqlite3_file_control(handle, "main", SQLITE_FCNTL_LAST_ERRNO, &error);
  sqlite3_file* log = nullptr;
  sqlite3_file_control(handle, "main", SQLITE_FCNTL_JOURNAL_POINTER, static_cast<void*>(&log));
  if (error == 0 && log != nullptr && log->pMethods != nullptr)
    log->pMethods->xFileControl(log, SQLITE_FCNTL_LAST_ERRNO, &error);
  return error;
}

int Bind(sqlite3_stmt* statement, int index, const Database::Value& value) {
  if (const auto* integer = std::get_if<int64_t>(&value))
    return sqlite3_bind_int64(statement, index, *integer);
  if (const auto* text = std::get_if<std::string_view>(&value)) {
    return sqlite3_bind_text64(statement, index, text->data(), text->size(), SQLITE_STATIC,
                               SQLITE_UTF8);
  }
  const auto& blob = std::get<Database::Blob>(value);
  std::string bytes = blob.message.SerializeAsString();
  bytes += TrailerOf(bytes, blob.salt);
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

absl::Status Database::Row::Parse(int column, google::protobuf::Message& message,
                                  std::string_view salt) const {
  const std::string blob = Text(column);
  const std::string_view body(blob.data(), blob.size() - std::min(blob.size(), kTrailerBytes));
  if (blob.ends_with(TrailerOf(body, salt)) && message.ParseFromString(body))
    return absl::OkStatus();
  // A row whose checksum is wrong, or was hit itself, has a field that no message defines.
  if (message.ParseFromString(blob) && message.GetReflection()->GetUnknownFields(message).empty() &&
      !std::string_view(blob).substr(body.size()).starts_with(kChecksumTag))
    return absl::OkStatus();
  return database_.Damaged(
      absl::StrCat("a stored ", message.GetDescriptor()->name(), " does not match its checksum"));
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

bool Database::HasMoved() const {
  int moved = 0;
  sqlite3_file_control(handle_.get(), "main", SQLITE_FCNTL_HAS_MOVED, &moved);
  struct stat log = {};
  const bool found = stat((file_ + "-wal").c_str(), &log) == 0;
  if (!found && errno != ENOENT) return false;
  if (log_inode_ == 0) log_inode_ = log.st_ino;
  return moved != 0 || log.st_ino != log_inode_;
}

absl::Status Database::CopyTo(const std::filesystem::path& file) {
  unlink(file.c_str());
  ASSIGN_OR_RETURN(const Database copy, Open(file, /*create=*/true));
  sqlite3_backup* backup = sqlite3_backup_init(copy.handle_.get(), "main", handle_.get(), "main");
  if (backup == nullptr) return copy.LastError();
  const int copied = sqlite3_backup_step(backup, -1);
  sqlite3_backup_finish(backup);
  return copied == SQLITE_DONE ? absl::OkStatus()
                               : PassingError(file.string(), ": ", sqlite3_errstr(copied));
}

absl::Status Database::Verify() const {
  sqlite3_db_release_memory(handle_.get());  // Drops the cached pages.
  return RunCheck("PRAGMA quick_check(1)");
}

absl::Status Database::VerifyTable(std::string_view table) const {
  return RunCheck(absl::StrCat("PRAGMA integrity_check(", table, ")"));
}

absl::Status Database::RunCheck(std::string_view pragma) const {
  return Query(pragma, {}, [&](const Row& row) {
    if (row.Text(0) == "ok") return absl::OkStatus();
    return DamagedUnlessUnread(absl::StrReplaceAll(row.Text(0), {{"\n", " "}}));
  });
}

absl::Status Database::DamagedUnlessUnread(std::string_view how) const {
  if (const int error = LastSystemError(handle_.get()); error != 0)
    return PassingError(file_, ": cannot be read: ", std::generic_category().message(error));
  return Damaged(how);
}

absl::Status Database::Damaged(std::string_view how) const {
  return BadInput(file_, ": is damaged: ", how,
                  ". Restore it from a copy, or move the record away and give --adopt-checkpoint.");
}

absl::Status Database::LastError() const {
  const int code = sqlite3_errcode(handle_.get());
  const std::string message = sqlite3_errmsg(handle_.get());
  if (sqlite3_extended_errcode(handle_.get()) == SQLITE_IOERR_SHORT_READ)
    return DamagedUnlessUnread("it or its log has been cut short");
  // A full disk, an I/O error or a lock that another process holds may all pass.
  if (code != SQLITE_NOTADB && code != SQLITE_CORRUPT && code != SQLITE_ERROR)
    return PassingError(file_, ": ", message);
  return DamagedUnlessUnread(message);
}

}  // namespace lockstep
