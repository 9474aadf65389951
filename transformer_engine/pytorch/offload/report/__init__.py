"""Describes a pass to the user. It only reads the log, the trace and the ledger."""
