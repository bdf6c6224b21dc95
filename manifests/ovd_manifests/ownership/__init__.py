"""Owning an output: a command removes or replaces only files that ovdkit wrote, or refuses before it begins.

- `layout` says which names a command uses, and finds other people's files among them.
- `claims` is for resumable jobs, which several processes with the same settings may share.
- `exclusive` is for resumable runs that one process has to itself.
- `results` is for files that each run of a command replaces.
"""
