#include "coordinator/record/record.h"

#include "base/error.h"
#include "base/status_macros.h"
#include "job/job_version.h"

namespace lockstep {
namespace {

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
  if (std::error_code ignored; !std::filesystem::exists(folder.record(), ignored))
    return NoRun(folder);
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
                       {name, &*value})
                 : absl::OkStatus();
  };
  return database_.Transaction([&] {
    if (writes.job) {
      RETURN_IF_ERROR(database_.Execute("REPLACE INTO run (rowid, id, job) VALUES (1, ?, ?)",
                                        {run_id, &*writes.job}));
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
                                        {writes.step->decision().step(), &*writes.step}));
    if (writes.validation) {
      absl::StatusOr<v1::StepRecord> row = ReadStep(writes.validation->step());
      if (row.ok()) {
        row->set_validation_loss(writes.validation->loss());
        RETURN_IF_ERROR(database_.Execute("UPDATE steps SET record = ? WHERE step = ?",
                                          {&*row, writes.validation->step()}));
      }
    }
    for (const v1::Event& event : writes.events)
      RETURN_IF_ERROR(database_.Execute("INSERT INTO events (event) VALUES (?)", {&event}));
    RETURN_IF_ERROR(put("membership", writes.membership));
    RETURN_IF_ERROR(put("checkpoints", writes.checkpoints));
    return put("run", writes.state);
  });
}

absl::StatusOr<Record::Header> Record::ReadHeader() const {
  Header header;
  RETURN_IF_ERROR(
      database_.Query("SELECT 'job', job, id FROM run UNION ALL SELECT name, value, '' FROM state",
                      {}, [&](const Database::Row& row) {
                        const std::string name = row.Text(0);
                        if (name == "run") return row.Parse(1, header.state);
                        if (name == "membership") return row.Parse(1, header.membership);
                        if (name == "checkpoints") return row.Parse(1, header.checkpoints);
                        if (name != "job") return absl::OkStatus();
                        header.run_id = row.Text(2);
                        return row.Parse(1, header.job);
                      }));
  return header;
}

absl::StatusOr<v1::StepRecord> Record::ReadStep(int64_t step) const {
  v1::StepRecord record;
  RETURN_IF_ERROR(database_.Query("SELECT record FROM steps WHERE step = ?", {step},
                                  [&](const Database::Row& row) { return row.Parse(0, record); }));
  if (!record.has_decision())
    return BadInput("the record has no step ", step,
                    ". `lockstep history` lists those that it has.");
  return record;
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

absl::Status Record::ForEachEventAfter(
    int64_t id, absl::FunctionRef<void(int64_t, const v1::Event&)> visit) const {
  v1::Event event;
  return database_.Query("SELECT id, event FROM events WHERE id > ? ORDER BY id", {id},
                         [&](const Database::Row& row) {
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
