"""`init`: from a folder of data to a job that trains on it."""
