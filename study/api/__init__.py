"""A function for each command. Its keywords are the command's flags, and its docstring is the command's help.

The functions are in `starting`, `continuing`, `editing`, `results` and `notebooks`, and their options in `option`.
`patchstudy --help` reads those files, so each function imports its work only when it is called.
Users get a function through `calls.public`, which checks its arguments.
"""
