"""The centre process: approvals, the privacy ledger, message handling and the local report."""
