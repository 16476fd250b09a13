// Prints the tiles of the headers, in the form of candidates.txt.
#include <iostream>
#include <tuple>

#include "attention/model/kernel_table.h"
#include "attention/plan/mma_tiles.h"

using namespace flash_ext::attention;

// What a candidate may change.
auto tuned(const Tiles& t) {
  return std::tuple{t.consumers, t.cols, t.row_stages, t.qk_stages, t.v_stages, t.rows_in_registers};
}
auto tuned(const mma::Tiles& t) {
  return std::tuple{t.warps, t.warp_rows, t.cols, t.stages, t.held_in_registers, t.ctas_per_sm};
}

template <class AnyTiles>
void print(Family family, HeadDims dims, const char* launch, const AnyTiles& tiles) {
  const auto [a, b, c, d, e, f] = tuned(tiles);
  std::cout << std::boolalpha << static_cast<int>(family) << ' ' << dims.qk;
  if (dims.v != dims.qk) std::cout << '_' << dims.v;
  std::cout << ' ' << launch << " {" << a << ", " << b << ", " << c << ", " << d << ", " << e << ", " << f
            << "}\n";
}

// The functions for Hopper take no family, so `family_argument` is empty for it.
template <class... FamilyArgument>
void print_launches(Family family, HeadDims dims, FamilyArgument... family_argument) {
  using flash_ext::attention::backward_tiles, flash_ext::attention::forward_tiles,
      flash_ext::attention::makes_dk_and_dv_together, flash_ext::attention::can_sum_dq;
  using mma::backward_tiles, mma::forward_tiles, mma::makes_dk_and_dv_together, mma::can_sum_dq;
  const auto print_backward = [&](const char* launch, Gradients gradients) {
    print(family, dims, launch, backward_tiles(family_argument..., dims, Tier::kPlain, gradients));
  };
  print(family, dims, "fwd", forward_tiles(family_argument..., dims, Tier::kPlain));
  print_backward("dq", Gradients::kQuery);
  if (makes_dk_and_dv_together(family_argument..., dims)) {
    print_backward("dkv", Gradients::kKeyAndValue);
  } else {
    print_backward("dk", Gradients::kKey);
    print_backward("dv", Gradients::kValue);
  }
  if (!can_sum_dq(family_argument..., dims, Tier::kPlain)) return;
  if (family != Family::kSm90 || makes_dk_and_dv_together(family_argument..., dims)) {
    print_backward("all", Gradients::kAll);
  } else {
    print_backward("dqk", Gradients::kQueryAndKey);
  }
}

int main() {
  for (const HeadDims dims : kKernelHeadDims) {
    if (dims.is_wide()) continue;
    print_launches(Family::kSm90, dims);
    for (const Family family : {Family::kSm75, Family::kSm80, Family::kSm86}) {
      print_launches(family, dims, family);
    }
  }
}
