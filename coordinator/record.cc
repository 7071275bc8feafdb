#include "coordinator/record.h"

#include "base/exit_code.h"
#include "base/status_macros.h"

namespace lockstep {
namespace {

constexpr const char* kSchema[] = {
    "CREATE TABLE run (id TEXT NOT NULL, job BLOB NOT NULL, finish BLOB)",
    "CREATE TABLE steps (step INTEGER PRIMARY KEY, record BLOB NOT NULL)",
    "CREATE TABLE checkpoints (name TEXT PRIMARY KEY, step INTEGER NOT NULL)",
};

absl::Status NoRun(const RunFolder& folder) {
  return BadInput(
      folder.path.string(),
      ": holds no run: there is no record in it. Name the folder that was given as --run-dir.");
}

}  // namespace

absl::StatusOr<Record> Record::OpenToWrite(const RunFolder& folder) {
  ASSIGN_OR_RETURN(Database database, Database::Open(folder.record(), /*create=*/true));
  Record record(std::move(database));
  ASSIGN_OR_RETURN(const int64_t version, record.CheckedVersion(folder));
  // With a write-ahead log a commit is one append and one sync, and readers never hold it up.
  RETURN_IF_ERROR(record.database_.Execute("PRAGMA journal_mode = WAL"));
  RETURN_IF_ERROR(record.database_.Execute("PRAGMA synchronous = FULL"));
  if (version > 0) return record;
  RETURN_IF_ERROR(record.database_.Transaction([&] {
    for (const char* table : kSchema) RETURN_IF_ERROR(record.database_.Execute(table));
    return record.database_.Execute(absl::StrCat("PRAGMA user_version = ", kFormatVersion));
  }));
  return record;
}

absl::StatusOr<Record> Record::OpenToRead(const RunFolder& folder) {
  if (std::error_code ignored; !std::filesystem::exists(folder.record(), ignored))
    return NoRun(folder);
  ASSIGN_OR_RETURN(Database database, Database::Open(folder.record(), /*create=*/false));
  Record record(std::move(database));
  ASSIGN_OR_RETURN(const int64_t version, record.CheckedVersion(folder));
  if (version == 0) return NoRun(folder);
  return record;
}

absl::Status Record::Begin(const std::string& run_id, const v1::ResolvedJob& job) {
  return database_.Execute("REPLACE INTO run (rowid, id, job) VALUES (1, ?, ?)", {run_id, &job});
}

absl::Status Record::AddStep(const v1::StepRecord& step) {
  return database_.Execute("INSERT INTO steps VALUES (?, ?)", {step.decision().step(), &step});
}

absl::Status Record::SetFinish(const v1::Finish& finish) {
  return database_.Execute("UPDATE run SET finish = ?", {&finish});
}

absl::Status Record::AddCheckpoint(int64_t step, const std::string& name) {
  return database_.Execute("INSERT INTO checkpoints VALUES (?, ?)", {name, step});
}

absl::Status Record::RemoveCheckpoint(const std::string& name) {
  return database_.Execute("DELETE FROM checkpoints WHERE name = ?", {name});
}

absl::StatusOr<Record::Header> Record::ReadHeader() const {
  Header header;
  RETURN_IF_ERROR(database_.Query(
      "SELECT id, job, finish, finish IS NOT NULL FROM run", {}, [&](const Database::Row& row) {
        header.run_id = row.Text(0);
        RETURN_IF_ERROR(row.Parse(1, header.job));
        return row.Integer(3) != 0 ? row.Parse(2, header.finish.emplace()) : absl::OkStatus();
      }));
  return header;
}

absl::StatusOr<int64_t> Record::LastStep() const {
  return ReadInteger("SELECT max(step) FROM steps");
}

absl::Status Record::ForEachStepAfter(int64_t step,
                                      absl::FunctionRef<void(const v1::StepRecord&)> visit) const {
  v1::StepRecord record;
  return database_.Query("SELECT record FROM steps WHERE step > ? ORDER BY step", {step},
                         [&](const Database::Row& row) {
                           RETURN_IF_ERROR(row.Parse(0, record));
                           visit(record);
                           return absl::OkStatus();
                         });
}

absl::StatusOr<std::vector<std::string>> Record::CheckpointsNewestFirst() const {
  std::vector<std::string> names;
  RETURN_IF_ERROR(database_.Query("SELECT name FROM checkpoints ORDER BY step DESC, rowid DESC", {},
                                  [&](const Database::Row& row) {
                                    names.push_back(row.Text(0));
                                    return absl::OkStatus();
                                  }));
  return names;
}

absl::StatusOr<int64_t> Record::ReadInteger(std::string_view sql) const {
  int64_t value = 0;
  RETURN_IF_ERROR(database_.Query(sql, {}, [&](const Database::Row& row) {
    value = row.Integer(0);
    return absl::OkStatus();
  }));
  return value;
}

absl::StatusOr<int64_t> Record::CheckedVersion(const RunFolder& folder) const {
  ASSIGN_OR_RETURN(const int64_t version, ReadInteger("PRAGMA user_version"));
  if (version > kFormatVersion) {
    return BadInput(folder.record().string(), ": has format version ", version,
                    ", and this Lockstep reads up to ", kFormatVersion, ". Use a newer one.");
  }
  return version;
}

}  // namespace lockstep
