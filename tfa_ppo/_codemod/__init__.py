"""`tfa-ppo migrate`: rewrites TF-Agents programs to use this package, and reports problems.

`files` finds the files, `readers` parses each into one syntax tree, and `scopes` resolves its
names. From those, `rewriting` makes the edits, and `api_checks` and `dependency_checks` produce the
findings.
"""
