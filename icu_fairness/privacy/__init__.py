"""The differentially private model and its privacy-utility trade-off. `storage/ledger.py` records the budget."""
