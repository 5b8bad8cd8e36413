"""The public functions. Each mirrors the command of the same name; docs/api.md lists them.

PyTorch takes seconds to import, so each function checks its options and starts its clock first.
"""
