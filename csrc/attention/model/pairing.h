// Which query and which head a row of a block stands for. Heads that share their keys can share a block,
// which fills its rows when queries are few: with four heads, rows 0 to 3 are query 0, and rows 4 to 7 are
// query 1.
#pragma once

#include "attention/model/band.h"

namespace flash_ext::attention {

// By default a block has one head, and a row is a query or a key.
struct Pairing {
  static constexpr int kMostShift = 7;

  int shift = 0;        // a query has 2^shift rows
  int last_member = 0;  // of the block's heads, counted from its first; a query's later rows are padding

  FLASH_EXT_HOST_DEVICE int first_row_of(int query) const { return query * (1 << shift); }
  FLASH_EXT_HOST_DEVICE int query_of(int row) const { return row >> shift; }
  FLASH_EXT_HOST_DEVICE Range queries_of(Range rows) const {
    return {query_of(rows.begin), query_of(rows.end - 1) + 1};
  }

  FLASH_EXT_HOST_DEVICE int place_of(int row) const { return row & ((1 << shift) - 1); }
  // Padding counts as the last head, so that it can be looked up.
  FLASH_EXT_HOST_DEVICE int member_of(int row) const { return min_of(place_of(row), last_member); }
  FLASH_EXT_HOST_DEVICE bool is_padding(int row) const { return place_of(row) > last_member; }
  FLASH_EXT_HOST_DEVICE bool has_padding() const { return is_padding(-1); }
};

}  // namespace flash_ext::attention
