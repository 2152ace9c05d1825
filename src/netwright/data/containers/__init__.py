"""The files and databases that hold samples: LMDB, LevelDB, IDX, NumPy and CSV."""
