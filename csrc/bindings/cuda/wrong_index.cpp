#include "bindings/cuda/wrong_index.h"

#include <atomic>
#include <string>
#include <utility>

#include "bindings/cuda/torch_support.h"
#include "common/cuda_status.h"

namespace flash_ext::bindings {
namespace {

using namespace attention;

std::atomic<WrongIndex*> shared_record{nullptr};

// Never freed, since CUDA graphs keep its address.
WrongIndex* allocate_record() {
  // The first call may come while a graph is captured, which forbids allocating unless it is relaxed.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  void* memory = nullptr;
  const cudaError_t error =
      cudaHostAlloc(&memory, sizeof(WrongIndex), cudaHostAllocPortable | cudaHostAllocMapped);
  cudaThreadExchangeStreamCaptureMode(&mode);
  throw_if_error(cuda_status(error, "allocating pinned memory"));
  return shared_record = new (memory) WrongIndex{};
}

bool is_flash_varlen(Caller caller) {
  return caller == Caller::kFlashVarlen || caller == Caller::kFlashVarlenByUsedKeys;
}

// Up to the last index's opening bracket, as with the names of the other arguments.
std::string name_of_length(const WrongIndex& wrong) {
  if (wrong.caller == Caller::kFlashVarlen)
    return "cu_seqlens_k[" + std::to_string(wrong.entry + 1) + "] - cu_seqlens_k";
  return wrong.caller == Caller::kFlashVarlenByUsedKeys ? "seqused_k" : "cache_seqlens";
}

const char* name_of_start(Caller caller) {
  if (is_flash_varlen(caller)) return "leftpad_k";
  return caller == Caller::kKvcache ? "cache_starts" : "cache_leftpad";
}

std::string describe_index(const WrongIndex& wrong) {
  const std::string entry = std::to_string(wrong.entry), value = std::to_string(wrong.value),
                    detail = std::to_string(wrong.detail);
  const std::string out_of_range = "[" + entry + "] must be between 0 and " + detail;
  const std::string page = wrong.caller == Caller::kFlashKvcacheByBatchIndex
                               ? "cache_batch_idx[" + entry + "]"
                               : "block_table[" + entry + ", " + detail + "]";
  switch (wrong.kind) {
    case IndexKind::kLength:
      return name_of_length(wrong) + out_of_range +
             (is_flash_varlen(wrong.caller) ? " (what block_table holds)"
                                            : " (the capacity less the new tokens)") +
             ", got " + value;
    case IndexKind::kStart:
      return name_of_start(wrong.caller) + out_of_range + " (the sequence's length), got " + value;
    case IndexKind::kPage:
      return page + " must be an index into the caches' first axis, got " + value;
    case IndexKind::kSharedSlot:
      return page + " must give each new token a slot of its own, but sequence " + value +
             " uses the same one";
    case IndexKind::kRow:
      return "cache_rows" + out_of_range + ", got " + value;
    case IndexKind::kSharedRow:
      return "cache_rows[" + entry + "] must be a row of its own, but sequence " + value +
             " appends to it too";
    case IndexKind::kTarget:
      return "target" + out_of_range + ", or ignore_index, got " + value;
    default:
      return (wrong.kind == IndexKind::kQueryOffset ? "cu_seqlens_q" : "cu_seqlens_k") + out_of_range +
             " and no less than the offsets before it, got " + value;
  }
}

const char* name_of(Caller caller) {
  if (caller == Caller::kLinearCrossEntropy) return "linear_cross_entropy";
  if (caller == Caller::kVarlen) return "attn_varlen";
  if (is_flash_varlen(caller)) return "flash_attn_varlen_func";
  return caller == Caller::kKvcache ? "attn_kvcache" : "flash_attn_with_kvcache";
}

}  // namespace

IndexReporter index_reporter(Caller caller) {
  static WrongIndex* const record = allocate_record();
  return {record, caller};
}

void raise_wrong_index() {
  WrongIndex* const record = shared_record;
  if (record == nullptr || static_cast<volatile WrongIndex*>(record)->kind == IndexKind::kNone) return;
  std::atomic_thread_fence(std::memory_order_acquire);
  const WrongIndex wrong = std::exchange(*record, {});
  if (!wrong.exists()) return;  // Another thread has raised it.
  const char* outcome = wrong.kind == IndexKind::kTarget
                            ? ". Its loss and gradients got NaN."
                            : ". The sequences that use it got NaN, and changed no cache.";
  // Not a ValueError, which callers would take for a refusal of the present call's arguments.
  throw std::runtime_error(std::string("an earlier call of ") + name_of(wrong.caller) +
                           " had a wrong index on the GPU: " + describe_index(wrong) + outcome);
}

FLASH_EXT_OPS_WITHOUT_TENSORS(m) { m.impl("raise_wrong_index", TORCH_BOX(&raise_wrong_index)); }

}  // namespace flash_ext::bindings
