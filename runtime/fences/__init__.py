"""The only modules that may use another library's private API, so that an upgrade has one file to check.

`lint-imports` enforces this, through the contract in `scripts/fence_contract.py`.
"""
