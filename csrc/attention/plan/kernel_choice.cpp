#include <algorithm>
#include <cstdlib>
#include <iterator>

#include "attention/model/kernel_table.h"
#include "attention/plan/plan.h"

namespace flash_ext::attention {
namespace {

// Hopper's instructions exist on Hopper alone. The others run on every later GPU, through their PTX.
bool can_run(const DeviceInfo& device, Family family) {
  if (family == Family::kSm90) return device.capability == 90;
  return device.capability >= arch_of(family) && device.smem_per_block >= shared_memory_limit(family);
}

}  // namespace

Status choose_family(const DeviceInfo& device, Family& chosen) {
  constexpr Family kBestFirst[] = {Family::kSm90, Family::kSm80, Family::kSm86, Family::kSm75};
  const char* const variable = std::getenv("FLASH_EXT_FORCE_ARCH");
  const std::string forced = variable != nullptr ? variable : "";
  std::string choices;
  for (const Family family : kBestFirst) {
    if (!can_run(device, family)) continue;
    const std::string number = std::to_string(static_cast<int>(family));
    if (forced.empty() || forced == number) {
      chosen = family;
      return {};
    }
    choices += (choices.empty() ? "" : ", ") + number;
  }
  const std::string gpu = "sm_" + std::to_string(device.capability);
  if (choices.empty())
    return Status::error("the attention kernels need sm_75 or newer, and this GPU is " + gpu);
  return Status::error("FLASH_EXT_FORCE_ARCH is '" + forced + "'; on this " + gpu +
                       " GPU, unset it or use one of " + choices);
}

bool KernelId::has(Pass pass) const {
  return std::any_of(std::begin(kKernelTable), std::end(kKernelTable), [&](const KernelRow& row) {
    return row.dims == dims && row.pass == pass && row.arch == arch_of(family) &&
           (dtype == DType::kFloat16 ? row.fp16 : row.bf16);
  });
}

std::string KernelId::name() const {
  const std::string v_width = dims.v == dims.qk ? "" : "_" + std::to_string(dims.v);
  return "hdim" + std::to_string(dims.qk) + v_width + "_" + name_of(dtype) + "_sm" +
         std::to_string(static_cast<int>(family));
}

Status choose_kernel(const Problem& problem, const DeviceInfo& device, KernelId& kernel) {
  Family family{};
  FLASH_EXT_RETURN_IF_ERROR(choose_family(device, family));
  if (size_of(problem.dtype) != 2) {
    return Status::error(std::string("the attention kernels take fp16 or bf16, not ") +
                         name_of(problem.dtype));
  }
  if (family == Family::kSm75 && problem.dtype == DType::kBFloat16) {
    return Status::error("sm_75 has no bf16 tensor cores; use fp16 (torch.float16) for attention");
  }
  for (const HeadDims dims : kKernelHeadDims) {
    kernel = {family, problem.dtype, dims};
    if (!problem.dims.fits_in(dims) || (dims.is_latent() && !problem.values_in_keys)) continue;
    if (kernel.has(Pass::kForward)) return {};
    return Status::error("head dims above " + std::to_string(kWidestSlice) +
                         " need more shared memory than the 64 KB that sm_75 gives a block");
  }
  return Status::error("no attention kernel holds head dims " + std::to_string(problem.dims.qk) + " and " +
                       std::to_string(problem.dims.v) +
                       "; the limit is 512, or 576 for a cache's keys whose first channels are its values");
}

}  // namespace flash_ext::attention
