"""A site whose keys and values are sharded between ranks, run on one shard at a time and merged."""
