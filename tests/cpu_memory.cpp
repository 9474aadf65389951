// An allocator for torch's CPU tensors that counts the bytes it has handed out.
// Like torch's own, it tells the profiler of each block.

#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>
#include <c10/core/impl/alloc_cpu.h>

#include <atomic>

namespace {

// Each block begins with its size, in a header that keeps the data aligned.
constexpr size_t kHeader = c10::gAlignment;
std::atomic<size_t> handed_out{0};

void release(void* data) {
  if (data == nullptr) return;
  c10::profiledCPUMemoryReporter().Delete(data);
  void* block = static_cast<char*>(data) - kHeader;
  handed_out -= *static_cast<size_t*>(block);
  c10::free_cpu(block);
}

struct CountingAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t nbytes) override {
    void* data = nullptr;
    if (nbytes > 0) {
      void* block = c10::alloc_cpu(kHeader + nbytes);
      *static_cast<size_t*>(block) = nbytes;
      handed_out += nbytes;
      data = static_cast<char*>(block) + kHeader;
      c10::profiledCPUMemoryReporter().New(data, nbytes);
    }
    return {data, data, &release, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, size_t nbytes) const override {
    default_copy_data(to, from, nbytes);
  }
};

}  // namespace

extern "C" void install() { c10::SetCPUAllocator(new CountingAllocator); }

extern "C" size_t tensor_bytes() { return handed_out; }
