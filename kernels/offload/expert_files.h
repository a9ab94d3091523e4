// Reads experts from the model's files, and tiles them into blobs.
// Python reads this header.
#pragma once

#include <string>

#include "kernels/offload/arena.h"

constexpr int DISK_BLOCK = 4096;  // a direct read's offset, size and buffer are multiples of this
constexpr int NOT_TILED = -1;     // in place of a weight type

// A file of the model, with its status from when the header was read.
struct ModelFile {
  const u8* name;    // for messages
  const u8* target;  // what /proc/self/fd gave as its path
  i64 size;
  i64 modified_ns;
  i64 changed_ns;
  u32 links;
  u32 mode;
  int descriptor;
  bool drops_pages;  // reads pass through the page cache, but must not stay there
};

// A range of a file that one thread reads for an expert. It consists of strips of equal size, which are
// adjacent in the file and `strip_stride` apart in the blob.
struct BlobPart {
  i64 file_offset;    // for expert 0
  i64 expert_stride;  // in the file
  i64 blob_offset;
  i64 strip_stride;
  i64 strip_bytes;
  int strips;
  int file;
  int type;  // a weight type, or NOT_TILED
  int rows;  // of a strip
  int columns;
};

struct ExpertFiles {
  const ModelFile* files;
  const BlobPart* parts;
  const int* first_part;  // [layers + 1]
  i64 buffer_bytes;       // enough for any part, with its alignment
  int experts;            // in each layer
};

// Returns an empty string, or the reason why the blob must not be used. `buffer` is aligned to DISK_BLOCK.
std::string read_part(const ExpertFiles& files, const BlobPart& part, int expert, u8* buffer, u8* blob);
