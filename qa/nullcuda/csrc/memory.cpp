// Device memory, pinned memory and copies.
//
// Device memory is address space that the process has reserved. It takes no room until it is
// written, and only small copies write it, so a device can be far larger than the machine.
#include <sys/mman.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

#include "nullcuda.h"

namespace nullcuda {
namespace {

constexpr size_t kLargestRealCopy = 64 << 10;  // enough for lengths, offsets and scales

struct Block {
  size_t bytes;
  int device;
};

class Blocks {
 public:
  void add(const void* start, Block block) { by_start_[uintptr_t(start)] = block; }

  // Returns a block of no bytes if none starts there.
  Block take(const void* start) {
    auto entry = by_start_.extract(uintptr_t(start));
    return entry ? entry.mapped() : Block{};
  }

  const Block* overlapping(const void* start, size_t bytes = 1) const {
    auto next = by_start_.lower_bound(uintptr_t(start) + bytes);
    if (next == by_start_.begin()) return nullptr;
    const auto& [its_start, block] = *--next;
    return uintptr_t(start) < its_start + block.bytes ? &block : nullptr;
  }

 private:
  std::map<uintptr_t, Block> by_start_;
};

struct Memory {
  std::mutex mutex;
  Blocks on_device, pinned, managed;
  size_t used[kMostDevices] = {};
};

std::atomic<bool> refuses_to_pin;

void* address_space(size_t bytes) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  return start == MAP_FAILED ? nullptr : start;
}

bool charge(Block block) {
  auto& memory = lasting<Memory>();
  std::lock_guard lock(memory.mutex);
  if (memory.used[block.device] + block.bytes > memory_bytes()) return false;
  memory.used[block.device] += block.bytes;
  return true;
}

void refund(Block block) {
  auto& memory = lasting<Memory>();
  std::lock_guard lock(memory.mutex);
  memory.used[block.device] -= block.bytes;
}

cudaError_t add_pinned(void* start, size_t bytes) {
  auto& memory = lasting<Memory>();
  std::lock_guard lock(memory.mutex);
  if (memory.pinned.overlapping(start, bytes)) return fail(cudaErrorHostMemoryAlreadyRegistered);
  memory.pinned.add(start, {bytes, use_context()});
  return cudaSuccess;
}

cudaMemoryType type_of(const void* address) {
  cudaPointerAttributes attributes;
  cudaPointerGetAttributes(&attributes, address);
  return attributes.type;
}

void note_copy(const void* target, const void* source, size_t bytes, cudaMemcpyKind kind) {
  const bool is_upload = kind == cudaMemcpyHostToDevice;
  const bool is_download = kind == cudaMemcpyDeviceToHost;
  const std::string direction = is_upload ? "to_device" : is_download ? "to_host" : "on_device";
  const bool is_pageable =
      (is_upload || is_download) && type_of(is_upload ? source : target) != cudaMemoryTypeHost;
  note("copy", direction + ' ' + std::to_string(bytes) + (is_pageable ? " pageable" : " pinned"));
}

// The driver's virtual memory calls, which torch uses for expandable segments.

int reserve_addresses(void** start, size_t bytes) {
  *start = address_space(bytes);
  return *start ? 0 : cudaErrorMemoryAllocation;
}

int free_addresses(void* start, size_t bytes) { return munmap(start, bytes); }

int create_pages(Block** handle, size_t bytes) {
  const Block block{bytes, use_context()};
  if (!charge(block)) return cudaErrorMemoryAllocation;
  *handle = new Block(block);
  return 0;
}

int release_pages(Block* handle) {
  refund(*handle);
  delete handle;
  return 0;
}

int succeed() { return 0; }

}  // namespace

extern "C" {

void nullcuda_refuse_to_pin(int refuses) { refuses_to_pin = refuses; }

cudaError_t cudaMalloc(void** start, size_t bytes) {
  const Block block{bytes, use_context()};
  if (!charge(block)) return fail(cudaErrorMemoryAllocation);
  if (!(*start = address_space(bytes))) {
    refund(block);
    return fail(cudaErrorMemoryAllocation);
  }
  note("allocation", std::to_string(bytes));
  auto& memory = lasting<Memory>();
  std::lock_guard lock(memory.mutex);
  memory.on_device.add(*start, block);
  return cudaSuccess;
}

// Managed memory is paged in and out by the driver, so it is charged to no device.
cudaError_t cudaMallocManaged(void** start, size_t bytes, unsigned) {
  const Block block{bytes, use_context()};
  if (!(*start = address_space(bytes))) return fail(cudaErrorMemoryAllocation);
  auto& memory = lasting<Memory>();
  std::lock_guard lock(memory.mutex);
  memory.managed.add(*start, block);
  return cudaSuccess;
}

cudaError_t cudaMemPrefetchAsync(const void* start, size_t, cudaMemLocation, unsigned,
                                 cudaStream_t) {
  use_context();
  return type_of(start) == cudaMemoryTypeManaged ? cudaSuccess : fail(cudaErrorInvalidValue);
}

cudaError_t cudaFree(void* start) {
  use_context();
  if (!start) return cudaSuccess;
  note("wait", "free");
  auto& memory = lasting<Memory>();
  std::unique_lock lock(memory.mutex);
  const Block block = memory.on_device.take(start), managed = memory.managed.take(start);
  lock.unlock();
  munmap(start, block.bytes + managed.bytes);
  refund(block);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  auto& memory = lasting<Memory>();
  std::lock_guard lock(memory.mutex);
  *total = memory_bytes();
  *free = *total - memory.used[use_context()];
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* start, size_t bytes, unsigned) {
  if (refuses_to_pin) return fail(cudaErrorMemoryAllocation);
  note("pin", std::to_string(uintptr_t(start)) + ' ' + std::to_string(bytes));
  return add_pinned(start, bytes);
}

cudaError_t cudaHostUnregister(void* start) {
  use_context();
  auto& memory = lasting<Memory>();
  std::lock_guard lock(memory.mutex);
  return memory.pinned.take(start).bytes ? cudaSuccess : fail(cudaErrorHostMemoryNotRegistered);
}

cudaError_t cudaHostAlloc(void** start, size_t bytes, unsigned) {
  *start = address_space(bytes);
  return *start ? add_pinned(*start, bytes) : fail(cudaErrorMemoryAllocation);
}

cudaError_t cudaFreeHost(void* start) {
  auto& memory = lasting<Memory>();
  std::lock_guard lock(memory.mutex);
  munmap(start, memory.pinned.take(start).bytes);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  auto& memory = lasting<Memory>();
  std::lock_guard lock(memory.mutex);
  *attributes = {};
  if (const Block* block = memory.on_device.overlapping(address)) {
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = block->device;
  } else if (memory.pinned.overlapping(address)) {
    attributes->type = cudaMemoryTypeHost;
  } else if (const Block* block = memory.managed.overlapping(address)) {
    attributes->type = cudaMemoryTypeManaged;
    attributes->device = block->device;
  }
  return cudaSuccess;
}

// Triton asks for the device's address of each argument.
int cuPointerGetAttribute(uintptr_t* device_address, int, uintptr_t address) {
  *device_address = address;
  return 0;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t) {
  use_context();
  if (is_logging()) note_copy(target, source, bytes, kind);
  if (bytes <= kLargestRealCopy) memmove(target, source, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t) {
  use_context();
  nullcuda_note_kernel("memset");
  if (bytes <= kLargestRealCopy) memset(target, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  const std::map<std::string, void*> known = {
      {"cuMemAddressReserve", (void*)reserve_addresses},
      {"cuMemAddressFree", (void*)free_addresses},
      {"cuMemCreate", (void*)create_pages},
      {"cuMemRelease", (void*)release_pages},
  };
  *function = known.count(name) ? known.at(name) : (void*)succeed;
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

}  // extern "C"
}  // namespace nullcuda
