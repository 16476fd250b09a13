#include "attention/registry.h"

#include <utility>
#include <vector>

namespace flash_ext::attention {
namespace {

template <class Launcher>
std::vector<std::pair<KernelId, Launcher>>& entries() {
  static std::vector<std::pair<KernelId, Launcher>> list;
  return list;
}

template <class Launcher>
Status find(const KernelId& kernel, Launcher& launcher) {
  for (const auto& [id, candidate] : entries<Launcher>()) {
    if (!(id == kernel)) continue;
    launcher = candidate;
    return {};
  }
  return Status::error(
      "the attention kernel " + kernel.name() +
      " is not in this build. Build it, with FLASH_EXT_HEAD_DIMS and FLASH_EXT_DTYPES unset: "
      "FLASH_EXT_ARCHS=" +
      std::to_string(arch_of(kernel.family)) + " pip install ." +
      (arch_of(kernel.family) == 80 ? "  # or 100 or 120, on Blackwell" : ""));
}

}  // namespace

Registration::Registration(const KernelId& kernel, ForwardLauncher launcher) {
  entries<ForwardLauncher>().emplace_back(kernel, launcher);
}

Registration::Registration(const KernelId& kernel, BackwardLauncher launcher) {
  entries<BackwardLauncher>().emplace_back(kernel, launcher);
}

Registration::Registration(const KernelId& kernel, EightBitLauncher launcher) {
  entries<EightBitLauncher>().emplace_back(kernel, launcher);
}

Registration::Registration(const KernelId& kernel, DecodeLauncher launcher) {
  entries<DecodeLauncher>().emplace_back(kernel, launcher);
}

Registration::Registration(const KernelId& kernel, ShortLaunchers launchers) {
  entries<ShortLaunchers>().emplace_back(kernel, launchers);
}

Status find_launcher(const KernelId& kernel, ShortLaunchers& launchers) { return find(kernel, launchers); }
Status find_launcher(const KernelId& kernel, ForwardLauncher& launcher) { return find(kernel, launcher); }
Status find_launcher(const KernelId& kernel, BackwardLauncher& launcher) { return find(kernel, launcher); }
Status find_launcher(const KernelId& kernel, EightBitLauncher& launcher) { return find(kernel, launcher); }
Status find_launcher(const KernelId& kernel, DecodeLauncher& launcher) { return find(kernel, launcher); }

}  // namespace flash_ext::attention
