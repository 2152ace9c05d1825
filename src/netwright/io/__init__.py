"""Files and the machine: reading text, atomic writes, finding paths, and memory limits."""
