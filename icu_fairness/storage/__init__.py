"""The study's store/ directory: the caches, the audit history, the privacy ledger and the alert outbox."""
