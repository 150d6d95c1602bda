"""Pixels on disk in bulk: the cache, packs and tar shards."""
