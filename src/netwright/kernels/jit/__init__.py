"""From kernels that are written in Python to programs of native calls.

A kernel is an ordinary function that is *traced*: it runs once, on stand-ins for its arguments, and
what it does with them is written down as LLVM IR. So Python's own `if`, `range` and lists act at
compile time, and `when`, `loop` and `Variable` act at run time. That lets a kernel be specialised
for any register tile or fused formula, and compile in some tens of milliseconds.
"""
