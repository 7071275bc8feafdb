#include "coordinator/record/record.h"

#include "base/error.h"
#include "base/status_macros.h"
#include "job/job_version.h"
#include "storage/local_storage.h"

namespace lockstep {
namespace {

using Blob = Database::Blob;

constexpr const char* kSchema[] = {
    "CREATE TABLE run (id TEXT NOT NULL, job BLOB NOT NULL)",
    "CREATE TABLE state (name TEXT PRIMARY KEY, value BLOB NOT NULL)",
    "CREATE TABLE steps (step INTEGER PRIMARY KEY, record BLOB NOT NULL)",
    "CREATE TABLE superseded (step INTEGER NOT NULL, record BLOB NOT NULL)",
    "CREATE TABLE events (id INTEGER PRIMARY KEY, event BLOB NOT NULL)",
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
    return record.database_.Execute("PRAGMA user_version = 1");
  }));
  return record;
}

absl::StatusOr<Record> Record::OpenToRead(const RunFolder& folder) {
  const absl::StatusOr<bool> exists = LocalStorage().Exists(folder.record());
  RETURN_IF_ERROR(exists.status());
  if (!*exists) return NoRun(folder);
  ASSIGN_OR_RETURN(Database database, Database::Open(folder.record(), /*create=*/false));
  Record record(std::move(database));
  ASSIGN_OR_RETURN(const int64_t version, record.CheckedVersion(folder));
  if (version == 0 || record.ReadInteger("SELECT count(*) FROM run").value_or(1) == 0)
    return NoRun(folder);
  return record;
}

absl::Status Record::Write(const std::string& run_id, const Writes& writes) {
  const auto put = [&](std::string_view name, const auto& value) {
    // An update in place writes fewer pages than a replacement.
    return value ? database_.Execute(
                       "INSERT INTO state VALUES (?, ?) ON CONFLICT DO UPDATE SET value = "
                       "excluded.value",
                       {name, Blob{*value}})
                 : absl::OkStatus();
  };
  return database_.Transaction([&] {
    if (writes.job) {
      RETURN_IF_ERROR(database_.Execute("REPLACE INTO run (rowid, id, job) VALUES (1, ?, ?)",
                                        {run_id, Blob{*writes.job, run_id}}));
      RETURN_IF_ERROR(
          database_.Execute(absl::StrCat("PRAGMA user_version = ", VersionOf(*writes.job))));
    }
    if (writes.supersede_from) {
      for (const char* sql : {"INSERT INTO superseded SELECT * FROM steps WHERE step >= ?",
                              "DELETE FROM steps WHERE step >= ?"})
        RETURN_IF_ERROR(database_.Execute(sql, {*writes.supersede_from}));
    }
    if (writes.step)
      RETURN_IF_ERROR(database_.Execute("INSERT INTO steps VALUES (?, ?)",
                                        {writes.step->decision().step(), Blob{*writes.step}}));
    if (writes.validation) {
      RETURN_IF_ERROR(AmendStep(writes.validation->step(), [&](v1::StepRecord& row) {
        AddValidation(*writes.validation, row);
      }));
    }
    if (writes.update_norm) {
      RETURN_IF_ERROR(AmendStep(writes.update_norm->step, [&](v1::StepRecord& row) {
        if (!row.has_update_norm()) row.set_update_norm(writes.update_norm->norm);
      }));
    }
    for (const v1::Event& event : writes.events)
      RETURN_IF_ERROR(database_.Execute("INSERT INTO events (event) VALUES (?)", {Blob{event}}));
    RETURN_IF_ERROR(put("membership", writes.membership));
    RETURN_IF_ERROR(put("checkpoints", writes.checkpoints));
    return put("run", writes.state);
  });
}

// A row that is missing or damaged is left as it is.
absl::Status Record::AmendStep(int64_t step, absl::FunctionRef<void(v1::StepRecord&)> amend) {
  absl::StatusOr<v1::StepRecord> row = ReadStep(step);
  if (!row.ok())
    return ClassOf(row.status()) == ErrorClass::kPassing ? row.status() : absl::OkStatus();
  amend(*row);
  return database_.Execute("UPDATE steps SET record = ? WHERE step = ?", {Blob{*row}, step});
}

absl::Status Record::CopySteps(const Record& from, int64_t last_step) {
  return database_.Transaction([&] {
    absl::Status inserted;
    RETURN_IF_ERROR(from.ForEachStepAfter(0, [&](const v1::StepRecord& row) {
      if (inserted.ok() && row.decision().step() <= last_step)
        inserted = database_.Execute("INSERT INTO steps VALUES (?, ?)",
                                     {row.decision().step(), Blob{row}});
    }));
    return inserted;
  });
}

absl::Status Record::Restore(const RunFolder& folder) {
  const std::string path = folder.record();
  RETURN_IF_ERROR(database_.CopyTo(path + ".restored"));
  // A reader may have left a new log, which does not belong to the copy.
  FileSystem& files = LocalFileSystem();
  if (std::error_code ignored; std::filesystem::exists(path, ignored))
    RETURN_IF_ERROR(files.Rename(path, path + ".replaced"));
  for (const char* suffix : {"-wal", "-shm"}) RETURN_IF_ERROR(files.Remove(path + suffix));
  RETURN_IF_ERROR(files.Rename(path + ".restored", path));
  RETURN_IF_ERROR(files.SyncFolder(folder.path));
  ASSIGN_OR_RETURN(*this, OpenToWrite(folder));
  return absl::OkStatus();
}

absl::StatusOr<Record::Header> Record::ReadHeaderIn(const RunFolder& folder) {
  ASSIGN_OR_RETURN(const Record record, OpenToRead(folder));
  return record.ReadHeader();
}

absl::StatusOr<Record::Header> Record::ReadAnyHeaderIn(const RunFolder& folder) {
  absl::StatusOr<Header> header = ReadHeaderIn(folder);
  return header.status() == NoRun(folder) ? Header() : header;
}

absl::StatusOr<Record::Header> Record::ReadHeader() const {
  Header header;
  bool has_state = false;
  const auto read = [&](const Database::Row& row) {
    const std::string name = row.Text(0);
    has_state |= name == "run";
    if (name == "run") return row.Parse(1, header.state);
    if (name == "membership") return row.Parse(1, header.membership);
    if (name == "checkpoints") return row.Parse(1, header.checkpoints);
    if (name != "job") return database_.Damaged("a part of the run's state has an unknown name");
    header.run_id = row.Text(2);
    return row.Parse(1, header.job, /*salt=*/header.run_id);
  };
  RETURN_IF_ERROR(database_.Query(
      "SELECT 'job', job, id FROM run UNION ALL SELECT name, value, '' FROM state", {}, read));
  if (has_state == header.run_id.empty())
    return database_.Damaged("the job or its state is missing");
  // A lost row would pass for a run with no checkpoints.
  RETURN_IF_ERROR(database_.VerifyTable("state"));
  return header;
}

absl::StatusOr<v1::RunState> Record::ReadState() const {
  v1::RunState state;
  RETURN_IF_ERROR(database_.Query("SELECT value FROM state WHERE name = 'run'", {},
                                  [&](const Database::Row& row) { return row.Parse(0, state); }));
  return state;
}

// The row has the step's number, and then its record.
absl::Status Record::ParseStep(const Database::Row& row, v1::StepRecord& record) const {
  RETURN_IF_ERROR(row.Parse(1, record));
  if (record.decision().step() == row.Integer(0)) return absl::OkStatus();
  return database_.Damaged(absl::StrCat("step ", row.Integer(0), " has the row of another"));
}

absl::StatusOr<std::optional<v1::StepRecord>> Record::FindStep(int64_t step) const {
  v1::StepRecord record;
  RETURN_IF_ERROR(
      database_.Query("SELECT step, record FROM steps WHERE step = ?", {step},
                      [&](const Database::Row& row) { return ParseStep(row, record); }));
  return record.has_decision() ? std::optional(std::move(record)) : std::nullopt;
}

absl::StatusOr<v1::StepRecord> Record::ReadStep(int64_t step) const {
  ASSIGN_OR_RETURN(std::optional<v1::StepRecord> row, FindStep(step));
  if (!row) return MissingStep(step);
  return *std::move(row);
}

absl::Status Record::ForEachStepAfter(int64_t step,
                                      absl::FunctionRef<void(const v1::StepRecord&)> visit) const {
  v1::StepRecord record;
  std::optional<int64_t> next;
  const auto read = [&](const Database::Row& row) {
    RETURN_IF_ERROR(ParseStep(row, record));
    if (next && *next != row.Integer(0) && !record.follows_gap())
      return database_.Damaged(absl::StrCat("step ", *next, " is missing"));
    next = row.Integer(0) + 1;
    visit(record);
    return absl::OkStatus();
  };
  return database_.Query("SELECT step, record FROM steps WHERE step > ? ORDER BY step", {step},
                         read);
}

absl::Status Record::ForEachEventAfter(
    int64_t id, absl::FunctionRef<void(int64_t, const v1::Event&)> visit) const {
  v1::Event event;
  return database_.Query("SELECT id, event FROM events WHERE id > ? ORDER BY id", {id},
                         [&](const Database::Row& row) {
                           if (row.Integer(0) != ++id)
                             return database_.Damaged(absl::StrCat("event ", id, " is missing"));
                           RETURN_IF_ERROR(row.Parse(1, event));
                           visit(row.Integer(0), event);
                           return absl::OkStatus();
                         });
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
