"""`extract`: plan what the store lacks, compute it on workers, and list it under a dataset."""
