#include "kernels/offload/expert_files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstring>
#include <system_error>

extern "C" void tile_matrix(int type, const u8* source, int rows, int columns, u8* target);

namespace {

i64 nanoseconds(const timespec& time) { return time.tv_sec * 1'000'000'000LL + time.tv_nsec; }

std::string text(const u8* characters) { return reinterpret_cast<const char*>(characters); }

bool was_renamed(const ModelFile& file) {
  char path[PATH_MAX];
  const std::string link = "/proc/self/fd/" + std::to_string(file.descriptor);
  const ssize_t length = readlink(link.c_str(), path, sizeof path);
  return length >= 0 && std::string(path, length) != text(file.target);
}

// The kernel updates a file's times before it changes the data. So if the times are the same after a read,
// that read saw the original.
std::string find_change(const ModelFile& file) {
  struct stat now;
  if (fstat(file.descriptor, &now)) return "cannot be read: " + std::generic_category().message(errno);
  if (now.st_size < file.size) return "was truncated while in use";
  const bool was_modified = now.st_size != file.size || nanoseconds(now.st_mtim) != file.modified_ns;
  // A writer can put the modification time back, but not the change time. That one also moves when the file
  // is deleted, linked, renamed or given other permissions, which does no harm.
  const bool was_changed = nanoseconds(now.st_ctim) != file.changed_ns && now.st_nlink == file.links &&
                           now.st_mode == file.mode && !was_renamed(file);
  return was_modified || was_changed ? "was rewritten while in use" : "";
}

// Reads whole blocks from `start`, until at least `needed` bytes have come. The last block may be cut short
// by the end of the file.
std::string read_blocks(const ModelFile& file, i64 start, i64 needed, u8* buffer) {
  const i64 size = (needed + DISK_BLOCK - 1) / DISK_BLOCK * DISK_BLOCK;
  for (i64 done = 0; done < needed;) {
    const ssize_t count = pread(file.descriptor, buffer + done, size - done, start + done);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return "cannot be read: " + std::generic_category().message(errno);
    if (count == 0) return "was truncated while in use";
    done += count;
  }
  if (file.drops_pages) posix_fadvise(file.descriptor, start, size, POSIX_FADV_DONTNEED);
  return "";
}

bool report(const std::string& problem, u8* error) {
  problem.copy(reinterpret_cast<char*>(error), READ_ERROR_BYTES - 1);
  return false;
}

}  // namespace

std::string read_part(const ExpertFiles& files, const BlobPart& part, int expert, u8* buffer, u8* blob) {
  const ModelFile& file = files.files[part.file];
  const i64 offset = part.file_offset + expert * part.expert_stride, skipped = offset % DISK_BLOCK;
  const std::string error =
      read_blocks(file, offset - skipped, skipped + part.strips * part.strip_bytes, buffer);
  const std::string change = find_change(file);  // which explains an error better than the error does
  if (!change.empty() || !error.empty()) return text(file.name) + " " + (change.empty() ? error : change);

  for (int strip = 0; strip < part.strips; strip++) {
    const u8* source = buffer + skipped + strip * part.strip_bytes;
    u8* target = blob + part.blob_offset + strip * part.strip_stride;
    if (part.type == NOT_TILED) {
      std::memcpy(target, source, part.strip_bytes);
    } else {
      tile_matrix(part.type, source, part.rows, part.columns, target);
    }
  }
  return "";
}

// These two return false after writing the reason to error[READ_ERROR_BYTES].

EXPORT bool check_file(const ModelFile* file, u8* error) {
  const std::string change = find_change(*file);
  return change.empty() || report(text(file->name) + " " + change, error);
}

// Reads a whole expert on this thread.
EXPORT bool read_expert(const ExpertFiles* files, int key, u8* buffer, u8* blob, u8* error) {
  const int layer = key / files->experts;
  for (int part = files->first_part[layer]; part < files->first_part[layer + 1]; part++) {
    const std::string problem = read_part(*files, files->parts[part], key % files->experts, buffer, blob);
    if (!problem.empty()) return report(problem, error);
  }
  return true;
}
