"""Files that hold many images: the cache, packs, tar shards, Parquet and video, also at URLs."""
