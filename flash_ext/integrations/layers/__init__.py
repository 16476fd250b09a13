"""The layers that `patch` replaces. Each layer's file has two functions.

`is_candidate(module)` says whether a module looks like that layer. `match(module)` tests what it computes,
and returns a `Replacement` or None, with the reasons for whatever is left.
"""
