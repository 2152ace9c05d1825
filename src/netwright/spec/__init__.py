"""The typed description of a job. It knows no file format and no PyTorch."""
