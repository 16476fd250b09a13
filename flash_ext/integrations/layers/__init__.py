"""The layers that `patch` replaces. Each file has two functions.

`is_candidate(module)` says whether a module looks like that layer. `match(module)` tests what it computes,
and returns a replacement or None, with the reasons for whatever is left. A replacement is called as the
module's forward is, with the module first, and prints as what it runs.
"""
